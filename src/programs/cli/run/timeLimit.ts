/** `--stop-on`, `--stop-before` and `--requeue`: a time limit becomes a save and a new start. */
import * as Clock from "effect/Clock"
import * as Deferred from "effect/Deferred"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Schedule from "effect/Schedule"
import { formatDuration } from "../../../errors/format.js"
import { describeFailure, exec } from "../../../layers/platform/exec.js"
import { slurmJobId } from "../../job/about.js"
import { shutdownRequests } from "../signals.js"
import type { Flags } from "./flags.js"
import { say, warn } from "./say.js"

/** Each node reads the limit by itself, so another may stop the job up to this much sooner. */
const skewMillis = 10_000

/** Slurm gives whole seconds. */
const resolutionMillis = 1000

const retries = Schedule.jittered(Schedule.union(Schedule.exponential("1 second"), Schedule.spaced("2 minutes")))

/** The milliseconds in squeue's `[days-][hours:]minutes:seconds`. */
export const readTimeLeft = (text: string): number | undefined => {
  if (/^(UNLIMITED|NOT_SET)$/m.test(text)) return Number.POSITIVE_INFINITY
  // Past the limit, it says this.
  if (/^INVALID$/m.test(text)) return 0
  const [, days = 0, hours = 0, minutes, seconds] = /^(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)$/m.exec(text) ?? []
  return seconds === undefined
    ? undefined
    : 1000 * (Number(seconds) + 60 * (Number(minutes) + 60 * (Number(hours) + 24 * Number(days))))
}

const askSqueue = Effect.fnUntraced(function* (job: string) {
  const answer = yield* exec(["squeue", "-h", "-j", job, "-o", "%L"], { timeout: "20 seconds" })
  const left = answer.status === 0 ? readTimeLeft(answer.output) : undefined
  if (left === undefined) return yield* Effect.fail(describeFailure(answer))
  return left + (yield* Clock.currentTimeMillis)
})

/** A busy controller may not answer for a while, which must not cost a long job its save. */
const untilAnswered = (ask: Effect.Effect<number, string>) =>
  Effect.catchAll(ask, (why) =>
    warn(`--stop-before has no effect until squeue gives the time limit (${why})`).pipe(
      Effect.zipRight(Effect.orDie(Effect.retry(ask, retries)))
    )
  )

/** How to ask when the job will be ended. The variable, which Slurm has set since 23.02, spares the controller. */
const limitSource = (job: string | undefined) => {
  const seconds = Number(process.env.SLURM_JOB_END_TIME || Number.NaN)
  if (seconds > 0) return Effect.succeed(1000 * seconds)
  return job === undefined ? undefined : askSqueue(job)
}

const requeue = Effect.fnUntraced(function* (job: string) {
  yield* say([`regroup: asking Slurm to requeue job ${job}`])
  const answer = yield* exec(["scontrol", "requeue", job], { timeout: "1 minute" })
  // Slurm may signal the whole step, and so this command, before it has answered.
  if (answer.status !== 0 && answer.status !== "SIGTERM")
    yield* warn(`the job was not requeued: ${describeFailure(answer)}`)
})

/** The job's requests to stop, and what the one node that speaks for it does once it has been stopped. */
export const watchTimeLimit = Effect.fnUntraced(function* (flags: Flags) {
  const job = slurmJobId(process.env)
  const cause = yield* Deferred.make<string>()
  const hear = (signal: string) =>
    Deferred.unsafeDone(cause, Effect.succeed(`got ${signal}, which --stop-on takes for SIGTERM`))
  const { preempt, ...requests } = yield* shutdownRequests(flags.signalsToHandle, { signals: flags.stopOn, hear })
  let stopAt = Number.POSITIVE_INFINITY
  let hadNoTime = false

  const awaitLimit = Effect.gen(function* () {
    const askLimit = limitSource(job)
    if (askLimit === undefined) return yield* warn("--stop-before has no effect: this is no Slurm job.")
    const margin = Duration.toMillis(flags.stopBefore)
    const timeLeft = Effect.map(Clock.currentTimeMillis, (now) => stopAt - now)
    const beganAt = yield* Clock.currentTimeMillis
    stopAt = (yield* untilAnswered(askLimit)) - margin
    hadNoTime = stopAt <= beganAt + resolutionMillis
    while ((yield* timeLeft) > resolutionMillis) {
      // Node's timers overflow at 2^31 ms.
      yield* Effect.sleep(Math.min(yield* timeLeft, 2 ** 30))
      // The limit may have been raised meanwhile.
      stopAt = yield* Effect.match(askLimit, { onFailure: () => stopAt, onSuccess: (limit) => limit - margin })
    }
    yield* Deferred.succeed(
      cause,
      `Slurm's time limit is within ${formatDuration(margin)}, which --stop-before takes for SIGTERM`
    )
  })

  if (Duration.isFinite(flags.stopBefore)) yield* Effect.forkScoped(awaitLimit)
  yield* Effect.forkScoped(Effect.flatMap(cause, (words) => Effect.map(say([`regroup: ${words}`]), preempt)))

  const afterStop = Effect.gen(function* () {
    const isDue = (yield* Deferred.isDone(cause)) || (yield* Clock.currentTimeMillis) >= stopAt - skewMillis
    if (!flags.requeue || job === undefined || !isDue) return
    yield* hadNoTime ? warn("the job is not requeued, as --stop-before left it no time to run") : requeue(job)
  })
  return { requests, afterStop }
})
