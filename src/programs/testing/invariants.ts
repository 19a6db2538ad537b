import * as Cause from "effect/Cause"
import * as Duration from "effect/Duration"
import * as Exit from "effect/Exit"
import type { JobError } from "../../errors/job.js"
import type { Failed } from "../../services/Attempt.js"
import type { JournalEntry } from "../../services/Journal.js"
import type { Fault } from "./inject.js"
import { deadlines, type Move, type Scenario } from "./scenario.js"
import { expectedResult, type Seen } from "./simulatedWorker.js"
import type { VirtualRun } from "./virtualTime.js"

/* What must hold of every simulated run, whatever its faults. */

/** An entry of a simulation's trace: the journal's entries, and what the simulator itself did and saw. */
export type Observation =
  | JournalEntry
  | (Seen & { readonly at: number })
  | { readonly _tag: "Struck"; readonly at: number; readonly attempt: number; readonly fault: Fault }
  | { readonly _tag: "RankBegan" | "RankEnded"; readonly at: number; readonly attempt: number; readonly rank: number }

interface SimulatedRun {
  readonly scenario: Scenario
  readonly trace: ReadonlyArray<Observation>
  readonly run: VirtualRun<ReadonlyArray<unknown>, JobError>
}

/** Gives a sentence for each violation. */
type Invariant = (record: SimulatedRun) => Iterable<string>

const failures = (trace: SimulatedRun["trace"]) =>
  trace.flatMap((entry, index) =>
    entry._tag === "AttemptDecided" && entry.verdict.outcome._tag === "Failed"
      ? [{ ...entry, index, outcome: entry.verdict.outcome, restartAfter: entry.verdict.restartAfter }]
      : []
  )

export function* oneLiveAttempt({ trace }: Pick<SimulatedRun, "trace">): Generator<string, void, void> {
  const live = new Map<number, number>()
  for (const entry of trace) {
    if (entry._tag === "RankEnded") live.set(entry.attempt, (live.get(entry.attempt) ?? 0) - 1)
    if (entry._tag !== "RankBegan") continue
    for (const [attempt, ranks] of live) {
      if (attempt !== entry.attempt && ranks > 0)
        yield `attempt ${entry.attempt} began while attempt ${attempt} was live`
    }
    live.set(entry.attempt, (live.get(entry.attempt) ?? 0) + 1)
  }
}

const lateForCollective = ["CollectiveTimeoutError", "BroadcastCollectiveTimeoutError"] as const

/** The errors that each fault may rightly be reported as. */
const expectedErrors: { readonly [Tag in Fault["_tag"]]: ReadonlyArray<JobError["_tag"]> } = {
  Crash: ["WorkerExitedError"],
  Fail: ["UserExceptionWithTraceback"],
  Hang: [...lateForCollective, "WorkerHealthCheckTimeoutError"],
  Freeze: ["WorkerHealthCheckTimeoutError", "WorkerGroupStartupTimeoutError"],
  // A stream that survived a timeout has a longer deadline, so the peers' collective timeout may come first.
  StuckStream: ["StreamSyncTimeoutError", ...lateForCollective],
  SlowStart: ["WorkerGroupStartupTimeoutError"],
  SlowStop: []
}

/** The errors that each move may rightly end in. A retry must simply work. */
const refusals: { readonly [How in Move["how"]]: ReadonlyArray<JobError["_tag"]> } = {
  retry: [],
  remake: ["CollectiveUsageError"],
  skip: ["CollectiveUsageError"],
  together: ["CollectiveMismatchError"],
  inside: ["CollectiveMismatchError"],
  apart: []
}

/** A rank, and the errors for which it may be blamed. */
interface Suspect {
  readonly rank: number
  readonly errors: ReadonlyArray<JobError["_tag"]>
}

const suspectIn = (entry: Observation): ReadonlyArray<Suspect> => {
  if (entry._tag === "Struck") return [{ rank: entry.fault.rank, errors: expectedErrors[entry.fault._tag] }]
  return entry._tag === "Moved" ? [{ rank: entry.rank, errors: refusals[entry.how] }] : []
}

const misblamed = ({ casualties, error }: Failed, suspects: ReadonlyArray<Suspect>): string | undefined => {
  if (error.ranks.length === 0) return "blames no rank"
  const innocent = error.ranks.find(
    (rank) => !suspects.some((suspect) => suspect.rank === rank && suspect.errors.includes(error._tag))
  )
  if (innocent !== undefined) return `blames rank ${innocent}, to which no such fault happened`
  return error.ranks.some((rank) => casualties.includes(rank)) ? "lists the culprit among the casualties" : undefined
}

function* blameIsTrue({ scenario, trace }: SimulatedRun): Generator<string, void, void> {
  for (const { at, attempt, index, outcome } of failures(trace)) {
    const before = trace.slice(0, index).filter((entry) => "attempt" in entry && entry.attempt === attempt)
    const verdict = `attempt ${attempt} failed with ${outcome.error._tag}`
    if (scenario.failedChecks.includes(attempt)) {
      if (outcome.error._tag !== "WorkerHealthCheckFailedError")
        yield `${verdict}, but it was its device check that failed`
      continue
    }
    const wrong = misblamed(outcome, before.flatMap(suspectIn))
    if (wrong !== undefined) yield `${verdict}, and ${wrong}`
    const crash = before.find((entry) => entry._tag === "Struck" && entry.fault._tag === "Crash")
    if (crash !== undefined && crash.at < at) yield `${verdict} only ${at - crash.at} ms after a crash`
  }
}

function* valuesAreRight({ trace }: SimulatedRun): Generator<string, void, void> {
  for (const entry of trace) {
    if (entry._tag === "WrongValue") yield `in attempt ${entry.attempt}, rank ${entry.rank} ${entry.message}`
  }
}

function* budgetHolds({
  scenario: { maxRestarts, restartWindow },
  trace
}: SimulatedRun): Generator<string, void, void> {
  const failed = failures(trace)
  for (const [count, { at, attempt, index, restartAfter }] of failed.entries()) {
    const spent = failed.slice(0, count).filter((earlier) => at - earlier.at < restartWindow).length
    if (restartAfter !== null && spent >= maxRestarts) yield `attempt ${attempt} was restarted with the budget spent`
    if (restartAfter === null && spent < maxRestarts) yield `attempt ${attempt} ended the job with budget left`
    const next = trace.slice(index).find((entry) => entry._tag === "AttemptStarted")
    if (next !== undefined && next.at < at + Duration.toMillis(restartAfter ?? Duration.infinity)) {
      yield `the attempt after ${attempt} started before its time`
    }
  }
}

function* nothingIsLeft({ run, trace }: SimulatedRun): Generator<string, void, void> {
  if (run.exit === undefined) return
  const count = (tag: Observation["_tag"]) => trace.filter((entry) => entry._tag === tag).length
  if (count("RankBegan") !== count("RankEnded")) yield "a rank was left running"
  if (count("AttemptStarted") !== count("AttemptEnded")) yield "an attempt was never closed"
  if (run.leftFibers > 0) yield `${run.leftFibers} fibers were left running`
  if (run.leftTimers > 0) yield `${run.leftTimers} timers were left running`
}

function* jobFinishes({ run: { elapsed, exit }, scenario, trace }: SimulatedRun): Generator<string, void, void> {
  if (exit === undefined) return yield "the job never ended"
  const { stop, worldSize } = scenario
  const stopped = stop !== undefined && stop.at <= Duration.toMillis(elapsed)
  if (stopped && Duration.toMillis(elapsed) > stop.at + Duration.toMillis(deadlines.shutdownTimeout)) {
    yield "the job outlived the grace period of a stop"
  }
  if (Exit.isSuccess(exit)) {
    const right = exit.value.length === worldSize && exit.value.every((result) => result === expectedResult(scenario))
    return right ? undefined : yield `the job succeeded with the wrong results: ${exit.value.join(", ")}`
  }
  const [error] = Cause.failures(exit.cause)
  if (Cause.isDie(exit.cause)) return yield `the supervisor died: ${Cause.pretty(exit.cause)}`
  if (stopped && (error === undefined || error._tag === "JobInterruptedError")) return
  const last = failures(trace).at(-1)
  if (last?.restartAfter !== null || last.outcome.error.message !== error?.message)
    yield "the job failed, but not with its last verdict"
}

const invariants: ReadonlyArray<Invariant> = [
  oneLiveAttempt,
  blameIsTrue,
  valuesAreRight,
  budgetHolds,
  nothingIsLeft,
  jobFinishes
]

export const violationsIn = (record: SimulatedRun): ReadonlyArray<string> =>
  invariants.flatMap((check) => [...check(record)])
