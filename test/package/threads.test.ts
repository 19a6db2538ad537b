/** examples/threads, as a user's project that has only the built package. */
import { readFileSync } from "node:fs"
import { join } from "node:path"
import { buildSync } from "esbuild"
import { expect, it } from "vitest"
import { expectToCompile } from "../support/examples.js"
import { root, start } from "../support/job.js"
import { project } from "../support/project.js"

const read = (name: string) => readFileSync(join(root, "examples/threads", name), "utf8")

const files = {
  "threadGroup.ts": read("threadGroup.ts"),
  "main.ts": read("main.ts"),
  "rank.ts": `
import * as Effect from "effect/Effect"
import { runRank } from "effect-regroup"
import { Conformance } from "effect-regroup/testing"
import { connections } from "./threadGroup.js"

process.exit(await Effect.runPromise(runRank(Conformance.worker(process.argv[2]), connections, Conformance.schemas)))`,
  "suite.ts": `
import { test } from "node:test"
import { Effect } from "effect"
import { launch } from "effect-regroup"
import { Conformance } from "effect-regroup/testing"
import { threadGroup } from "./threadGroup.js"

const module = new URL("rank.js", import.meta.url)
const onThreads: Conformance.Launch = (scenario, options) => {
  const workerGroup = threadGroup(module, { argv: [scenario], inPlace: options.recovery === "in-place" })
  return launch(module, { ...options, ...Conformance.schemas, workerGroup })
}
for (const { name, run } of Conformance.checks(onThreads, { deadline: "2 seconds" })) {
  test(name, () => Effect.runPromise(run))
}`
}

/** The ranks' module is bundled whole, which starts several times faster. */
const run = (entry: string, ...nodeOptions: Array<string>) => {
  const cwd = project(files)
  const options = { absWorkingDir: cwd, outdir: cwd, bundle: true, platform: "node", format: "esm" } as const
  buildSync({ ...options, entryPoints: [entry], packages: "external" })
  buildSync({ ...options, entryPoints: ["rank.ts"] })
  return start(process.execPath, [...nodeOptions, entry.replace(".ts", ".js")], { cwd }).finished
}

it("compiles", () => expectToCompile([], files))

it("recovers from a blocked thread", async () => {
  expect(await run("main.ts")).toMatchObject({ code: 0, stdout: expect.stringContaining("3 in attempt 1") })
})

it("passes every check of the conformance suite", async () => {
  const { code, stderr, stdout } = await run("suite.ts", "--test-reporter=tap")
  expect(code, stdout + stderr).toBe(0)
  expect(stdout).toMatch(/^ok \d+ - recovers in place.*^ok \d+ - catches a rank whose event loop is blocked/ms)
})
