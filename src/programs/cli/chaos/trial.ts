import { range } from "effect/Array"
import * as Clock from "effect/Clock"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import { formatLimit } from "../../../errors/format.js"
import type { ProcessInfo } from "../../../layers/platform/procfs.js"
import type { CommandFailed } from "../exit.js"
import { statusOf } from "../signals.js"
import { checkBlame, type Fault, type FaultKind, type Problem } from "./faults.js"
import type { SeenAttempt, Subject } from "./subject.js"

export interface Timeouts {
  /** The longest wait for a verdict, and then for the ranks to run again. */
  readonly timeout: Duration.Duration
  /** How long after their start ranks count as running, if they never send `Ready`. */
  readonly readyAfter: Duration.Duration
  /** How long the run folder does not answer in a `disk` fault. */
  readonly stall: Duration.Duration
}

/** One fault, and what came of it. */
export interface Trial {
  readonly kind: FaultKind
  readonly runDir: string
  readonly attempt: number
  readonly rank: number | null
  readonly node: number | null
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

/** The journal was stalled too, and this lets it catch up. */
const afterStall = Duration.seconds(1)

/** A fault that has been injected. */
interface Strike {
  readonly rank?: number
  readonly node?: number
  /** Waits for the fault's effect, and sets right what a scheduler would. `goesOn` is false if the job is stuck. */
  readonly aftermath: Effect.Effect<{ readonly goesOn: boolean; readonly problems: Array<Problem> }, CommandFailed>
}

/** Gives nothing if what was to be hit has ended. */
const strike = (
  subject: Subject,
  attempt: SeenAttempt,
  { kind, where }: Fault,
  timeouts: Timeouts
): Strike | undefined => {
  const { timeout } = timeouts
  const blame = (hit: ReadonlyArray<number>) => {
    const wrong = attempt.decided && checkBlame(hit, attempt.decided.outcome)
    return wrong ? [wrong] : []
  }
  const verdictOn = (hit: ReadonlyArray<number>) =>
    Effect.map(
      subject.until(timeout, () => attempt.decided),
      (decided) => ({
        goesOn: decided !== undefined,
        problems: decided ? blame(hit) : [timedOut(subject, "the job gave no verdict", timeout)]
      })
    )

  if (kind === "kill" || kind === "freeze") {
    const rank = Math.floor(where * attempt.worldSize)
    const pid = attempt.pids.get(rank)
    const hit = pid !== undefined && subject.signalRank(pid, kind === "kill" ? "SIGKILL" : "SIGSTOP")
    return hit ? { rank, aftermath: verdictOn([rank]) } : undefined
  }

  if (kind === "node") {
    // The first node holds the store, and the job would end with it.
    const [node, size] = [1 + Math.floor(where * (subject.nodes - 1)), attempt.worldSize / subject.nodes]
    const replace = Effect.suspend(() =>
      attempt.decided?.outcome._tag === "Succeeded" ? Effect.void : subject.startNode(node)
    )
    const aftermath = Effect.zipLeft(verdictOn(range(node * size, (node + 1) * size - 1)), replace)
    return subject.killNode(node) ? { node, aftermath } : undefined
  }

  if (kind === "disk") {
    const aftermath = Effect.gen(function* () {
      yield* subject.stallFor(timeouts.stall)
      const outcome = (yield* subject.until(afterStall, () => attempt.decided))?.outcome
      // A commit has the job's own --collective-timeout as its limit.
      const isFair = outcome?._tag !== "Failed" || outcome.error._tag === "CheckpointWriteError"
      return { goesOn: true, problems: isFair ? [] : blame([]) }
    })
    return { aftermath }
  }

  const signal = kind === "preempt" ? "SIGTERM" : "SIGKILL"
  const aftermath = Effect.gen(function* () {
    const status = yield* subject.exit(timeout)
    if (status === undefined) return { goesOn: false, problems: [timedOut(subject, "the job did not stop", timeout)] }
    if (attempt.decided?.outcome._tag === "Succeeded") return { goesOn: false, problems: [] }
    const problems = kind === "preempt" ? blame([]) : []
    if (status !== statusOf(signal)) {
      problems.push({ kind: "failure", message: `the job answered ${signal} with status ${status}` })
    }
    problems.push(...(yield* checkLeaks(subject)))
    yield* subject.resume
    return { goesOn: true, problems }
  })
  return subject.signalSupervisors(signal) ? { aftermath } : undefined
}

/**
 * Injects a fault into a running attempt, and checks the verdict and the recovery. Gives nothing if the attempt ended
 * first.
 */
export const runTrial = Effect.fnUntraced(function* (
  subject: Subject,
  attempt: SeenAttempt,
  fault: Fault,
  timeouts: Timeouts
) {
  const processes = subject.processesOf(attempt)
  const at = yield* Clock.currentTimeMillis
  const struck = strike(subject, attempt, fault, timeouts)
  if (struck === undefined) return undefined
  const { goesOn, problems } = yield* struck.aftermath
  const { decided } = attempt
  if (decided && (decided.at < at || decided.outcome._tag === "Succeeded")) return undefined

  const ranOn = fault.kind === "disk" && decided === undefined
  const recovery = goesOn && !ranOn ? yield* awaitRunning(subject, timeouts, attempt.number) : undefined
  const restarted = recovery && Either.getOrUndefined(recovery)
  if (recovery && Either.isLeft(recovery)) problems.push(recovery.left)
  if (restarted) problems.push(...leak(yield* subject.survivors(0, processes), "their attempt"))
  const next = ranOn ? { attempt, since: at } : restarted

  const error = decided?.outcome._tag === "Failed" ? decided.outcome.error : undefined
  const trial: Trial = {
    kind: fault.kind,
    runDir: subject.runDir,
    attempt: attempt.number,
    rank: struck.rank ?? null,
    node: struck.node ?? null,
    verdict: error?._tag ?? decided?.outcome._tag ?? null,
    blamed: error?.ranks ?? [],
    detectedMillis: decided ? decided.at - at : null,
    recoveredMillis: next ? next.since - at : null,
    problems
  }
  return { trial, next: next?.attempt }
})
