import * as Clock from "effect/Clock"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import { formatLimit } from "../../../errors/format.js"
import type { ProcessInfo } from "../../../layers/platform/procfs.js"
import { statusOf } from "../signals.js"
import { checkBlame, type Fault, type FaultKind, hitsRank, type Problem } from "./faults.js"
import type { SeenAttempt, Subject } from "./subject.js"

export interface Timeouts {
  /** The longest wait for a verdict, and then for the ranks to run again. */
  readonly timeout: Duration.Duration
  /** How long after their start ranks count as running, if they never send `Ready`. */
  readonly readyAfter: Duration.Duration
}

/** One fault, and what came of it. */
export interface Trial {
  readonly kind: FaultKind
  readonly runDir: string
  readonly attempt: number
  readonly rank: number | null
  /** The tag of the verdict's error, else of its outcome. A killed supervisor gives none. */
  readonly verdict: string | null
  readonly blamed: ReadonlyArray<number>
  /** From the fault to the verdict, and to the moment when every rank runs again. */
  readonly detectedMillis: number | null
  readonly recoveredMillis: number | null
  readonly problems: ReadonlyArray<Problem>
}

/** Processes must be gone a second after their supervisor. This leaves room for a busy machine. */
const leakTimeout = Duration.seconds(5)

const runningSince = (attempt: SeenAttempt, { readyAfter }: Timeouts, now: number): number | undefined => {
  const assumed = attempt.startedAt + Duration.toMillis(readyAfter)
  if (attempt.readyAt !== undefined) return attempt.readyAt
  if (attempt.decided) return attempt.decided.outcome._tag === "Succeeded" ? attempt.decided.at : undefined
  return assumed <= now && attempt.pids.size === attempt.worldSize ? assumed : undefined
}

/** After so many attempts in a row that fail before their ranks run, the job is taken to be unable to start. */
export const maxFailedStarts = 3

/** Waits for an attempt numbered above `after` whose ranks all run, or have succeeded. */
export const awaitRunning = Effect.fnUntraced(function* (subject: Subject, timeouts: Timeouts, after: number) {
  const found = yield* subject.until(timeouts.timeout, (now) => {
    const attempt = subject.attempts.at(-1)
    if (attempt === undefined || attempt.number <= after) return undefined
    if (attempt.number > after + maxFailedStarts) return "failing" as const
    if (attempt.decided !== undefined && attempt.decided.outcome._tag !== "Succeeded") return undefined
    const since = runningSince(attempt, timeouts, now)
    return since === undefined ? undefined : { attempt, since }
  })
  if (typeof found === "object") return Either.right(found)
  const what = after < 0 ? "the ranks did not reach a collective (see --ready-after)" : "the ranks did not run again"
  const failing: Problem = { kind: "failure", message: `the job fails whenever it starts. See ${subject.log}` }
  return Either.left(found === "failing" ? failing : timedOut(subject, what, timeouts.timeout))
})

/** The problem when a wait was in vain: a stall if the supervisor still runs, else its exit. */
export const timedOut = (subject: Subject, what: string, timeout: Duration.Duration): Problem =>
  subject.status() === undefined
    ? { kind: "stall", message: `${what} in time. ${formatLimit("--timeout", timeout)}` }
    : { kind: "failure", message: `${what}: it exited with status ${subject.status()}. See ${subject.log}` }

const leak = (left: ReadonlyArray<ProcessInfo>, what: string): Array<Problem> => {
  const names = left.map(({ name, pid }) => `${pid} (${name})`).join(", ")
  return left.length === 0 ? [] : [{ kind: "leak", message: `still alive after ${what}: ${names}` }]
}

/** Once a supervisor has exited, nothing of its job may be left. */
export const checkLeaks = (subject: Subject): Effect.Effect<Array<Problem>> =>
  Effect.map(subject.survivors(leakTimeout), (left) => leak(left, "their supervisor")).pipe(
    Effect.zipLeft(subject.clear)
  )

const signals = { kill: "SIGKILL", freeze: "SIGSTOP", preempt: "SIGTERM", supervisor: "SIGKILL" } as const

/**
 * Injects a fault into a running attempt, and checks the verdict and the recovery. Gives nothing if the attempt ended
 * first.
 */
export const runTrial = Effect.fnUntraced(function* (
  subject: Subject,
  attempt: SeenAttempt,
  { kind, where }: Fault,
  timeouts: Timeouts
) {
  const { timeout } = timeouts
  const rank = hitsRank(kind) ? Math.floor(where * attempt.worldSize) : undefined
  const pid = rank === undefined ? undefined : attempt.pids.get(rank)
  const processes = subject.processesOf(attempt)
  const at = yield* Clock.currentTimeMillis
  const signalled =
    rank === undefined ? subject.signalSupervisor(signals[kind]) : pid && subject.signalRank(pid, signals[kind])
  if (!signalled) return undefined

  yield* rank === undefined ? subject.exit(timeout) : subject.until(timeout, () => attempt.decided)
  const { decided } = attempt
  if (decided && (decided.at < at || decided.outcome._tag === "Succeeded")) return undefined

  const problems: Array<Problem> = []
  const wrong = decided && kind !== "supervisor" && checkBlame(rank, decided.outcome)
  if (wrong) problems.push(wrong)
  const goesOn = rank === undefined ? subject.status() !== undefined : decided !== undefined
  if (!goesOn)
    problems.push(timedOut(subject, `the job ${rank === undefined ? "did not stop" : "gave no verdict"}`, timeout))
  else if (rank === undefined) {
    const status = subject.status()
    if (status !== statusOf(signals[kind])) {
      problems.push({ kind: "failure", message: `the job answered ${signals[kind]} with status ${status}` })
    }
    problems.push(...(yield* checkLeaks(subject)))
    yield* subject.resume
  }

  const recovery = goesOn ? yield* awaitRunning(subject, timeouts, attempt.number) : undefined
  const next = recovery && Either.getOrUndefined(recovery)
  if (recovery && Either.isLeft(recovery)) problems.push(recovery.left)
  if (next) problems.push(...leak(yield* subject.survivors(0, processes), "their attempt"))

  const error = decided?.outcome._tag === "Failed" ? decided.outcome.error : undefined
  const trial: Trial = {
    kind,
    runDir: subject.runDir,
    attempt: attempt.number,
    rank: rank ?? null,
    verdict: error?._tag ?? decided?.outcome._tag ?? null,
    blamed: error?.ranks ?? [],
    detectedMillis: decided ? decided.at - at : null,
    recoveredMillis: next ? next.since - at : null,
    problems
  }
  return { trial, next: next?.attempt }
})
