import * as Command from "@effect/cli/Command"
import * as Options from "@effect/cli/Options"
import * as Console from "effect/Console"
import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import * as Option from "effect/Option"
import { demoWorker } from "../../../layers/platform/assets.js"
import { CommandFailed } from "../exit.js"
import { subcommand } from "../subcommand.js"
import { main as run } from "./run.js"

const flags = ["--nproc-per-node=3", "--max-restarts=4", "--collective-timeout=2s"]

const options = {
  runDir: Options.text("run-dir").pipe(Options.withDescription("The folder for this run"), Options.optional),
  noFaults: Options.boolean("no-faults").pipe(Options.withDescription("Train undisturbed, to compare the final loss"))
}

const demo = Command.make("demo", options, ({ noFaults, runDir }) =>
  Effect.gen(function* () {
    const worker = yield* Either.mapLeft(demoWorker(), ({ message }) => new CommandFailed({ status: 1, message }))
    const plot = noFaults ? "" : " One will crash, and later one will hang."
    yield* Console.error(`Three processes train a small network together.${plot} This is:\n`)
    yield* Console.error(`    regroup ${flags.join(" ")} demo-worker.js\n`)
    const folder = Option.match(runDir, { onNone: () => [], onSome: (path) => [`--run-dir=${path}`] })
    yield* run([...flags, ...folder, "--standalone", worker, ...(noFaults ? ["--no-faults"] : [])])
    if (!noFaults)
      yield* Console.error("\nThe final loss is exactly that of an undisturbed run: regroup demo --no-faults")
  })
).pipe(Command.withDescription("Train a small network through one crash and one hang. It needs no Python."))

export const main = subcommand(demo, { ownsSignals: true })
