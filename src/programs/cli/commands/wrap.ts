import { resolve } from "node:path"
import * as Console from "effect/Console"
import * as Effect from "effect/Effect"
import * as Schedule from "effect/Schedule"
import * as Stream from "effect/Stream"
import { ignoring } from "../../../layers/platform/signals.js"
import { findExecutable, whyNotExecutable } from "../../job/executables.js"
import { safeLine } from "../../views/terminal.js"
import type { Main } from "../commands.js"
import { CommandFailed, UsageError } from "../exit.js"
import { allFlags, ignoredSignals } from "../run/flags.js"
import { warn } from "../run/say.js"
import { chooseFlags } from "../run/sources.js"
import { split } from "../run/split.js"
import { stopSignals } from "../run/values.js"
import { shutdownRequests } from "../signals.js"
import { version } from "../version.js"
import { wrapEnvironment } from "../wrap/environment.js"
import { watchJobs } from "../wrap/jobs.js"
import { startTool } from "../wrap/tool.js"

const usage = "Usage: regroup wrap [options] -- COMMAND [ARGS...]"

const help = `Runs a tool, such as accelerate launch, with Regroup in torchrun's place.

${usage}

The options are those of regroup run: see regroup --help. They add to the flags that the tool gives torchrun, and win
over them. The exit status is the tool's, or 128 + N if signal N stopped its job.`

const briefly = Schedule.upTo(Schedule.spaced("100 millis"), "30 seconds")

/** The tool may change its folder before it starts a job. */
const withFullPaths = (given: ReadonlyMap<string, string>) =>
  [...given].map(([key, text]) => {
    const isPath = text !== "" && ["DIR", "FILE"].includes(allFlags[key]?.takes ?? "")
    return [key, isPath ? resolve(text) : text] as const
  })

export const main: Main = Effect.fnUntraced(function* (args) {
  const cut = args.includes("--") ? args.indexOf("--") : args.length
  const { given, rest } = yield* split(args.slice(0, cut))
  if (given.has("help")) return yield* Console.log(help)
  if (given.has("version")) return yield* Console.log(version())
  const [command, ...words] = args.slice(cut + 1)
  if (!command || rest.length > 0)
    return yield* new UsageError({ message: `wrap needs a command, after --.\n${usage}` })
  // A bad value is refused before the tool has done any work. Slurm's defaults depend on the tool's flags too.
  const { flags } = yield* chooseFlags(given, { ...process.env, SLURM_JOB_ID: undefined })

  const jobs = yield* Effect.mapError(watchJobs, ({ message }) => new CommandFailed({ status: 1, message }))
  const env = yield* wrapEnvironment({ socket: jobs.path, options: withFullPaths(given) }, process.env)
  if (findExecutable(command, env) === undefined) {
    return yield* new UsageError({ message: `the command ${command} ${whyNotExecutable(command)}.` })
  }
  let stopped = false
  const hear = (name: NodeJS.Signals) => {
    stopped = true
    if (!jobs.signal(name)) requests.preempt()
  }
  const requests = yield* shutdownRequests(stopSignals, { signals: flags.stopOn, hear })
  const tool = yield* startTool(...ignoring(ignoredSignals(flags), command, words), env)
  const each = <A>(stream: Stream.Stream<A>, act: (value: A) => void) =>
    Effect.forkScoped(Stream.runForEach(stream, (value) => Effect.sync(() => act(value))))
  yield* each(requests.forwarded, jobs.signal)
  yield* each(requests.stops, (name) => {
    stopped = true
    tool.signal(name)
  })
  // A script may go on to its next job, or try again, when one has been stopped.
  yield* each(jobs.started, () => stopped && tool.signal("SIGTERM"))

  const warnIfNoJob = (what: string) => Effect.unless(warn(`${safeLine(command)} ${what}`), jobs.caught)
  yield* Effect.forkScoped(
    Effect.delay(warnIfNoJob("has not called torchrun yet, so nothing is supervised"), "1 minute")
  )
  const status = yield* tool.status
  // A script that dies may leave its job behind. One that succeeds may have put it in the background, a moment ago.
  if (status !== 0) jobs.signal("SIGTERM")
  else
    yield* Effect.repeat(Effect.void, { until: () => stopped || jobs.caught() || !tool.signal(0), schedule: briefly })
  yield* jobs.ended
  yield* warnIfNoJob(
    "never called torchrun, so nothing was supervised. Tools often skip it for one device or a CPU: give regroup the training script itself"
  )
  const own = (stopped || status !== 0) && jobs.lastStatus() > 128 ? jobs.lastStatus() : status
  if (own !== 0) return yield* new CommandFailed({ status: own })
}, Effect.scoped)
