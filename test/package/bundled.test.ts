/** An application that has Regroup bundled into it. */
import { cpSync } from "node:fs"
import { join } from "node:path"
import { buildSync } from "esbuild"
import { describe, expect, it } from "vitest"
import { start, workspace } from "../support/job.js"
import { project } from "../support/project.js"
import { lacks, python } from "../support/tools.js"

const files = {
  "train.py": `
import os, regroup
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    raise ValueError("bad batch")
regroup.result("trained")`,
  "worker.ts": `
import { Effect } from "effect"
import { Collective, DeviceStream, runWorker } from "effect-regroup"

runWorker(Effect.gen(function* () {
  const [group, stream] = yield* Effect.all([Collective, DeviceStream])
  if (group.attempt === 0) yield* Effect.fail("bad batch")
  return yield* group.allReduce(yield* (yield* stream.enqueue((x: number) => 2 * x, 21)).result)
}))`,
  "main.ts": `
import { Console, Effect, Stream } from "effect"
import { launch } from "effect-regroup"

const observe = Stream.runForEach((event) =>
  event._tag === "AttemptDecided" && event.verdict.outcome.error ? Console.log(event.verdict.outcome.error.summary)
  : event._tag === "RankStarted" ? Console.log("warm", event.warm) : Effect.void)
const job = launch(JSON.parse(process.argv[2]), { restart: 1, observe })
Effect.runPromise(Effect.matchEffect(job, { onSuccess: Console.log, onFailure: (error) => Console.log(error._tag, error.message) }))`
}

describe.each([
  ["esm", "mjs"],
  ["cjs", "cjs"]
] as const)("a bundle in %s", (format, extension) => {
  const run = async (worker: object, { installed }: { installed: boolean }) => {
    const source = project(files)
    const [entryPoints, outExtension] = [["main.ts", "worker.ts"], { ".js": `.${extension}` }]
    const options = { absWorkingDir: source, outdir: "out", bundle: true, minify: true, logLevel: "error" } as const
    buildSync({ ...options, entryPoints, outExtension, format, platform: "node" })
    const cwd = installed ? source : workspace({ "train.py": files["train.py"] })
    if (!installed) cpSync(join(source, "out"), join(cwd, "out"), { recursive: true })
    const args = [`out/main.${extension}`, JSON.stringify(worker)]
    const { code, stderr, stdout } = await start(process.execPath, args, { cwd, env: { PYTHON_EXEC: python } }).finished
    expect(code, stderr).toBe(0)
    return stdout
  }

  it("restarts a bundled worker, with no package installed", async () => {
    expect(await run({ module: `out/worker.${extension}` }, { installed: false })).toMatch(/bad batch.*\[ 42 \]/s)
  })

  it.skipIf(lacks("python"))(
    "runs Python with the probe and warm restarts, where the package is installed",
    async () => {
      expect(await run({ python: "train.py" }, { installed: true })).toMatch(
        /ValueError: bad batch\nwarm true\n\[ 'trained' \]/
      )
    }
  )

  it.skipIf(lacks("python"))("says at the start that it lacks the Python package, where it is not", async () => {
    const missing = /Regroup cannot find its Python package.*needs effect-regroup installed/
    const refused = await run({ python: "train.py" }, { installed: false })
    expect(refused).toMatch(/^WorkerGroupStartupFailedError/)
    expect(refused).toMatch(missing)
    expect(await run({ command: python, args: ["-c", ""] }, { installed: false })).toMatch(missing)
  })
})
