/** Wires a plan to the supervisor, and shows its journal on the console. */
import * as Clock from "effect/Clock"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import * as Fiber from "effect/Fiber"
import * as Layer from "effect/Layer"
import * as Schedule from "effect/Schedule"
import * as Stream from "effect/Stream"
import { formatDuration } from "../../../errors/format.js"
import { isJobError, type JobError, JobInterruptedError } from "../../../errors/job.js"
import { Feed } from "../../../layers/journal/feed.js"
import { endOpenLine } from "../../../layers/worker-group/output/capture.js"
import { Journal } from "../../../services/Journal.js"
import { Shutdown } from "../../../services/Shutdown.js"
import { devicesLayer } from "../../job/devices.js"
import { journalLayer, observe } from "../../job/journal.js"
import { workersLayer } from "../../job/workers.js"
import * as Restart from "../../Restart.js"
import { supervise } from "../../supervise.js"
import { paintFor } from "../../views/terminal.js"
import { renderCause } from "../../views/verdict.js"
import { type CommandError, CommandFailed } from "../exit.js"
import { statusOf } from "../signals.js"
import { watchdogLayer } from "../wiring/watchdog.js"
import { ConsoleView, warning } from "./console.js"
import { writeErrorFile } from "./errorFile.js"
import type { Flags } from "./flags.js"
import { chooseRunDir } from "./folder.js"
import { type Meeting, meet } from "./meeting.js"
import { keepMemoryFlat } from "./memory.js"
import type { Job, Plan } from "./plan.js"
import { countWorkers } from "./workerCount.js"

const say = (lines: ReadonlyArray<string>) =>
  Effect.sync(() => {
    if (lines.length === 0) return
    endOpenLine()
    process.stderr.write(`${lines.join("\n")}\n`)
  })

const restartSchedule = ({ maxRestarts, restartBackoff, restartWindow }: Flags) =>
  Schedule.intersect(
    Duration.isFinite(restartWindow) ? Restart.window(maxRestarts, restartWindow) : Restart.budget(maxRestarts),
    Restart.backoff({ max: Duration.isFinite(restartBackoff) ? restartBackoff : 0 })
  )

const announceStop = Effect.fnUntraced(function* ({ shutdownTimeout }: Flags) {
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

const superviseOnConsole = (job: Job, meeting: Meeting, view: ConsoleView) =>
  Effect.gen(function* () {
    const events = yield* (yield* Feed).subscribe
    const shown = yield* events.pipe(
      Stream.takeUntil((entry) => entry._tag === "JobEnded"),
      Stream.filter((entry) => entry._tag !== "Reported"),
      Stream.runForEach((entry) =>
        entry._tag === "AttemptDecided" && entry.verdict.restartAfter === null
          ? Effect.zipRight(say(view.show(entry)), Effect.forkScoped(announceSlowTeardown(view)))
          : say(view.show(entry))
      ),
      Effect.forkScoped
    )
    yield* Effect.forkScoped(announceStop(job.flags))
    yield* observe(job)
    const services = yield* Layer.build(
      Layer.mergeAll(meeting.layer, devicesLayer(job), watchdogLayer(job), workersLayer(job))
    ).pipe(
      Effect.tapError((error) =>
        Effect.flatMap(Journal, ({ record }) =>
          record({
            _tag: "JobEnded",
            status: "failed",
            error: isJobError(error) ? error : undefined,
            refusal: error._tag === "UsageError" ? error.message : undefined
          })
        )
      )
    )
    yield* Effect.forkScoped(keepMemoryFlat)
    yield* supervise({ restart: restartSchedule(job.flags), shutdownTimeout: job.flags.shutdownTimeout }).pipe(
      Effect.provide(services),
      Effect.ensuring(Fiber.await(shown))
    )
  }).pipe(Effect.scoped, Effect.provide(journalLayer(job, meeting)))

const prepare = Effect.fnUntraced(function* (plan: Plan) {
  const workers = yield* countWorkers(plan, (message) => say([warning(message, paintFor(process.stderr))]))
  const meeting = yield* meet(plan)
  const job: Job = { ...plan, workers, runDir: yield* chooseRunDir(plan.flags, meeting.runName) }
  return { job, meeting }
})

const isCommandError = (error: CommandError | JobError) => error._tag === "UsageError" || error._tag === "CommandFailed"

const statusAfter = (error: JobError) => (error._tag === "JobInterruptedError" ? statusOf(error.signal) : 1)

/** Runs the job to its verdict, which is printed once every worker and helper has gone. */
export const runJob = Effect.fnUntraced(function* (plan: Plan): Effect.fn.Return<void, CommandError> {
  const paint = paintFor(process.stderr)
  const { requested } = yield* Shutdown
  const stopped = Effect.flatMap(requested, (signal) => new JobInterruptedError({ ranks: [], signal }))
  yield* say(plan.warnings.map((message) => warning(message, paint)))

  const { error, view } = yield* Effect.gen(function* () {
    const { job, meeting } = yield* Effect.raceFirst(prepare(plan), stopped)
    const view = new ConsoleView(job, paint)
    const ended = yield* Effect.either(superviseOnConsole(job, meeting, view))
    const error = Either.isLeft(ended) ? ended.left : undefined
    return error !== undefined && isCommandError(error) ? yield* error : { error, view }
  }).pipe(
    Effect.scoped,
    Effect.mapError((error) =>
      isCommandError(error)
        ? error
        : new CommandFailed({ status: statusAfter(error), message: `${renderCause(error)} (${error._tag})` })
    )
  )
  const errorFile = process.env.TORCHELASTIC_ERROR_FILE
  if (errorFile && error !== undefined && error._tag !== "JobInterruptedError") {
    const now = yield* Clock.currentTimeMillis
    yield* Effect.catchAll(writeErrorFile(errorFile, error, now), (message) => say([warning(message, paint)]))
  }
  yield* say([...view.goodput(), ...view.verdict(error)])
  if (error !== undefined) return yield* new CommandFailed({ status: statusAfter(error) })
})
