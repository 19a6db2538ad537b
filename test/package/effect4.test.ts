/** The packed package, as npm installs it beside Effect 4. test/v4 has more on fibers, from the source. */

import { execFileSync } from "node:child_process"
import { cpSync, mkdtempSync, readdirSync, readFileSync, realpathSync, rmSync, writeFileSync } from "node:fs"
import { tmpdir } from "node:os"
import { join } from "node:path"
import { buildSync } from "esbuild"
import { afterAll, beforeAll, expect, it } from "vitest"
import { descendantsNamed } from "../support/descendants.js"
import { root, start, until } from "../support/job.js"
import { project } from "../support/project.js"
import { lacks } from "../support/tools.js"

const app = realpathSync(mkdtempSync(join(tmpdir(), "regroup-test-")))
const readJson = (...path: Array<string>) => JSON.parse(readFileSync(join(...path), "utf8"))

beforeAll(() => {
  const npm = (cwd: string, ...args: Array<string>) =>
    execFileSync("npm", [...args, "--loglevel=error", "--prefer-offline", "--no-audit", "--no-fund"], {
      cwd,
      encoding: "utf8"
    })
  // Packing in the repository would rebuild dist/, which other tests are using.
  const copy = join(app, "source")
  for (const part of ["dist", "python"]) cpSync(join(root, part), join(copy, part), { recursive: true })
  const { scripts, ...manifest } = readJson(root, "package.json")
  writeFileSync(join(copy, "package.json"), JSON.stringify(manifest))
  const tarball = join(copy, npm(copy, "pack").trim())

  cpSync(join(root, "test/package/effect4"), app, { recursive: true })
  writeFileSync(join(app, "package.json"), '{ "type": "module" }')
  npm(app, "install", `effect@${readJson(root, "node_modules/effect4/package.json").version}`, tarball)
  rmSync(copy, { recursive: true })
})
afterAll(() => rmSync(app, { recursive: true, force: true, maxRetries: 3 }))

const node = (...args: Array<string>) => start(process.execPath, args, { cwd: app })

/** The last line that the program printed, as JSON. */
const resultOf = async (running: ReturnType<typeof node>) => {
  const { code, stdout } = await running.finished
  expect(code, running.output()).toBe(0)
  return JSON.parse(stdout.trim().split("\n").at(-1))
}

it("installs no second Effect", () => {
  const folders = readdirSync(join(app, "node_modules"), { recursive: true, encoding: "utf8" })
  expect(folders.filter((folder) => /(^|node_modules\/)effect$/.test(folder))).toEqual(["effect"])
})

it("has the right types, with skipLibCheck off", async () => {
  const compilerOptions = {
    ...{ strict: true, exactOptionalPropertyTypes: true, skipLibCheck: false, noEmit: true },
    ...{ target: "ESNext", module: "NodeNext", types: ["node"], typeRoots: [join(root, "node_modules/@types")] }
  }
  writeFileSync(join(app, "tsconfig.json"), JSON.stringify({ compilerOptions, files: ["types.ts"] }))
  expect(await node(join(root, "node_modules/typescript/bin/tsc")).finished).toMatchObject({ stdout: "", code: 0 })
})

it.for([
  [
    "effect-regroup",
    4,
    /Error: effect-regroup is for Effect 3, and Effect 4 is installed. Import "effect-regroup\/v4"/
  ],
  ["effect-regroup/testing", 4, /Error: effect-regroup is for Effect 3.*"effect-regroup\/v4\/testing"/],
  [
    "effect-regroup/v4",
    3,
    /Error: effect-regroup\/v4 is for Effect 4, and Effect 3 is installed. Import "effect-regroup"/
  ],
  ["effect-regroup/v4/testing", 3, /Error: effect-regroup\/v4 is for Effect 4.*"effect-regroup\/testing"/]
] as const)("%s says which entry to use with Effect %i", async ([entry, effect, message]) => {
  const args = ["--input-type=module", "--eval", `import "${entry}"`]
  const ran = await start(process.execPath, args, { cwd: effect === 4 ? app : project({}) }).finished
  expect(ran).toMatchObject({ code: 1, stderr: expect.stringMatching(message) })
})

it("runs fibers under TestClock, also from a bundle in CommonJS", async () => {
  const expected = { results: [4, 4, 4, 4], starts: [0, 71, 142] }
  expect(await resultOf(node("clock.js"))).toEqual(expected)
  buildSync({
    absWorkingDir: app,
    entryPoints: ["clock.js"],
    outfile: "clock.cjs",
    bundle: true,
    platform: "node",
    logLevel: "error"
  })
  expect(await resultOf(node("clock.cjs"))).toEqual(expected)
})

it("passes the conformance suite, with fibers and with processes", async () => {
  const { code, stderr, stdout } = await node("--test-reporter=tap", "conformance.js").finished
  expect(code, stdout + stderr).toBe(0)
  expect(stdout).toMatch(/ok \d+ - fibers: recovers in place.*ok \d+ - processes: catches a rank whose event loop/s)
})

it("has a process worker in the application's trace and logger, and its frames in a failure", async () => {
  const { logs, spans, traceback } = await resultOf(node("traced.js"))
  expect(logs).toEqual([
    {
      level: "Debug",
      message: ["step", { loss: 0.5 }],
      annotations: { user: "ada", rank: 0, epoch: 2 },
      span: "step",
      logSpans: ["timed"]
    }
  ])
  expect(spans.step).toEqual({
    path: expect.stringMatching(/^app .*regroup.worker step$/),
    attributes: { size: 3 },
    events: 1,
    lasted: true
  })
  expect(traceback).toMatch(/^RangeError: no such shard\n +at (\S*\.)?loadShard .*traced\.js:\d+/)
  expect(traceback).not.toContain("node_modules")
})

it("answers calls from a pool of processes, and replaces a killed one from a standby", async () => {
  const job = node("pool.js")
  const [, pid] = await job.waitFor(/holding in (\d+)/)
  const standby = await until(job.output, () => descendantsNamed(job.pid, "v4/standby.js")[0])
  process.kill(Number(pid), "SIGKILL")
  expect(await resultOf(job)).toEqual({ lost: ["WorkerExitedError SIGKILL"], pid: standby })
})

it("runs a job on two nodes", async () => {
  expect(await resultOf(node("nodes.js"))).toEqual(Array(2).fill(["attempt 1: 2"]))
})

it.skipIf(lacks("python"))("runs Python, with its traceback, its output and its result", async () => {
  expect(await resultOf(node("python.js"))).toEqual({
    failures: ["ValueError: bad batch"],
    lines: ["0: training", "1: training"],
    results: [{ loss: 0.25 }]
  })
})

it("has a command that runs a TypeScript worker of Effect 4, and its own demo", async () => {
  const regroup = (...args: Array<string>) => node("node_modules/.bin/regroup", ...args).finished
  expect(await regroup("--nproc-per-node=2", "worker.ts")).toMatchObject({ code: 0, stdout: "sum 2\n" })
  expect(await regroup("demo", "--no-faults")).toMatchObject({ code: 0, stdout: expect.stringContaining("loss") })
})
