/** Runs a plan's job, and shows it on the console. */
import * as Clock from "effect/Clock"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Stream from "effect/Stream"
import { formatDuration } from "../../../errors/format.js"
import { isJobError, type JobError, JobInterruptedError } from "../../../errors/job.js"
import type { Subscriber } from "../../../layers/journal/feed.js"
import type { JournalEntry } from "../../../services/Journal.js"
import { Shutdown } from "../../../services/Shutdown.js"
import { runJob } from "../../job.js"
import { paintFor } from "../../views/terminal.js"
import { renderCause } from "../../views/verdict.js"
import { type CommandError, CommandFailed } from "../exit.js"
import { statusOf } from "../signals.js"
import { ConsoleView } from "./console.js"
import { describeJob } from "./describe.js"
import { writeErrorFile } from "./errorFile.js"
import { keepMemoryFlat } from "./memory.js"
import type { Plan } from "./plan.js"
import { say, warn } from "./say.js"
import { asUsageError } from "./values.js"

const announceStop = Effect.fnUntraced(function* (shutdownTimeout: Duration.Duration) {
  const signal = yield* (yield* Shutdown).requested
  const grace = Duration.isFinite(shutdownTimeout) ? ` within ${formatDuration(shutdownTimeout)}` : ""
  yield* say([
    `regroup: got ${signal}; stopping the workers${grace}${signal === "SIGINT" ? " (Ctrl-C again kills them)" : ""}`
  ])
})

/** The verdict is printed after teardown. If that is slow, the cause is not kept from the user meanwhile. */
const announceSlowTeardown = Effect.fnUntraced(function* (view: ConsoleView) {
  yield* Effect.sleep("2 seconds")
  yield* say(view.stillStopping())
})

const showOnConsole = (view: ConsoleView): Subscriber => {
  const show = Effect.fnUntraced(function* (entry: JournalEntry) {
    yield* say(view.show(entry))
    if (entry._tag === "JobStarted") yield* Effect.forkScoped(keepMemoryFlat)
    if (entry._tag === "AttemptDecided" && entry.verdict.restartAfter === null) {
      yield* Effect.forkScoped(announceSlowTeardown(view))
    }
  })
  return (entries) => Effect.scoped(Stream.runForEach(entries, show))
}

const statusAfter = (error: JobError) => (error._tag === "JobInterruptedError" ? statusOf(error.signal) : 1)

/** Succeeds once the job has ended, with its error if it has one. */
const runOnConsole = Effect.fnUntraced(function* (plan: Plan, subscribers: ReadonlyArray<Subscriber>) {
  const { requested } = yield* Shutdown
  const stopped = Effect.flatMap(requested, (signal) => new JobInterruptedError({ ranks: [], signal }))
  const job = yield* Effect.catchIf(
    Effect.raceFirst(describeJob(plan, warn), stopped),
    isJobError,
    (error) => new CommandFailed({ status: statusAfter(error), message: `${renderCause(error)} (${error._tag})` })
  )
  const { settings } = job
  const severalNodes = plan.flags.nnodes.max > 1
  const view = new ConsoleView({ settings, runDir: settings.runDir, severalNodes }, paintFor(process.stderr))
  yield* Effect.forkScoped(announceStop(settings.shutdownTimeout))
  const error = yield* Effect.matchEffect(runJob({ ...job, subscribers: [showOnConsole(view), ...subscribers] }), {
    onSuccess: () => Effect.succeed(undefined),
    onFailure: (error) => (error._tag === "InputError" ? Effect.fail(asUsageError(error)) : Effect.succeed(error))
  })
  return { error, view }
}, Effect.scoped)

/** Runs the job to its verdict, which is printed once every worker and helper has gone. */
export const execute = Effect.fnUntraced(function* (
  plan: Plan,
  afterStop: Effect.Effect<void>,
  subscribers: ReadonlyArray<Subscriber>
): Effect.fn.Return<void, CommandError> {
  yield* Effect.forEach(plan.warnings, warn)
  const { error, view } = yield* runOnConsole(plan, subscribers)
  const errorFile = process.env.TORCHELASTIC_ERROR_FILE
  if (errorFile && error !== undefined && error._tag !== "JobInterruptedError") {
    yield* Effect.catchAll(writeErrorFile(errorFile, error, yield* Clock.currentTimeMillis), warn)
  }
  yield* say([...view.goodput(), ...view.verdict(error)])
  if (error?._tag === "JobInterruptedError" && view.speaksOfEnd) yield* afterStop
  if (error !== undefined) return yield* new CommandFailed({ status: statusAfter(error) })
})
