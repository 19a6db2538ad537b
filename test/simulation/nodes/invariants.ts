import * as Cause from "effect/Cause"
import * as Exit from "effect/Exit"
import type { JobError } from "../../../src/errors/job.js"
import { stored } from "../../../src/layers/rendezvous/cluster/records.js"
import { oneLiveAttempt } from "../../../src/programs/testing/invariants.js"
import type { VirtualRun } from "../../../src/programs/testing/virtualTime.js"
import { isCharged } from "../../../src/services/Rendezvous.js"
import { hostName, type NodeObservation } from "./run.js"
import { etcdOutageLimit, type NodeFault, type NodeScenario, nodeTimeout } from "./scenario.js"

interface SimulatedRun {
  readonly scenario: NodeScenario
  readonly trace: ReadonlyArray<NodeObservation>
  readonly run: VirtualRun<ReadonlyArray<Exit.Exit<ReadonlyArray<unknown>, JobError>>, never>
}
type Breaches = Generator<string, void, void>

const oneLiveAttemptOnAll = ({ trace }: SimulatedRun) =>
  oneLiveAttempt({ trace: trace.filter((entry) => entry._tag !== "Fenced") })

function* noLateCommit({ trace }: SimulatedRun): Breaches {
  let latest = -1
  for (const entry of trace) {
    if (entry._tag === "RankBegan") latest = Math.max(latest, entry.attempt)
    if (entry._tag === "Fenced" && entry.attempt < latest)
      yield `attempt ${entry.attempt} could commit after attempt ${latest} began`
  }
}

function* noRankHeldTwice({ trace }: SimulatedRun): Breaches {
  const held = new Set<string>()
  for (const entry of trace) {
    if (entry._tag !== "RankBegan") continue
    const slot = `rank ${entry.rank} of attempt ${entry.attempt}`
    if (held.has(slot)) yield `${slot} was held twice`
    held.add(slot)
  }
}

/** The verdicts that came from the store. A node that lost the store, or was cut off, makes up one of its own. */
const verdicts = (trace: SimulatedRun["trace"]) =>
  trace.flatMap((entry) => {
    if (entry._tag !== "AttemptDecided") return []
    const error = entry.verdict.outcome._tag === "Failed" ? entry.verdict.outcome.error : undefined
    const isOwnVerdict =
      error?._tag === "NodeLostError" && error.node === hostName(entry.node) && error.reason.includes("cut off")
    return error?._tag === "StoreLostError" || isOwnVerdict ? [] : [entry]
  })

function* oneVerdictAndBudget({ scenario, trace }: SimulatedRun): Breaches {
  const first = new Map<number, string>()
  const jobOf = new Map(trace.flatMap((entry) => (entry._tag === "JobStarted" ? [[entry.node, entry.runId]] : [])))
  const spent = new Map<string | undefined, number>()
  for (const { attempt, node, verdict } of verdicts(trace)) {
    const text = stored.verdict.encode(verdict)
    if ((first.get(attempt) ?? text) !== text) yield `${hostName(node)} has another verdict for attempt ${attempt}`
    if (first.has(attempt)) continue
    first.set(attempt, text)
    if (!isCharged(verdict.outcome) || verdict.restartAfter === null) continue
    const restarts = (spent.get(jobOf.get(node)) ?? 0) + 1
    spent.set(jobOf.get(node), restarts)
    if (restarts > scenario.maxRestarts) {
      yield `attempt ${attempt} was restarted with the budget spent`
    }
  }
}

/** Whether some nodes heard of an attempt before this time, and others only after. Until then they have no links. */
const splitsStart = (trace: SimulatedRun["trace"], time: number) => {
  const starts = trace.filter((entry) => entry._tag === "AttemptStarted")
  return starts.some(
    ({ at, attempt }) => at < time && starts.some((late) => late.attempt === attempt && late.at >= time)
  )
}

/** Whether the scenario's only fault is too short to matter. */
const isHarmless = (fault: NodeFault, { scenario, trace }: SimulatedRun) => {
  if (!("lasts" in fault) || scenario.faults.length > 1) return false
  const riddenOut = fault._tag === "StoreOutage" && !splitsStart(trace, fault.at + fault.lasts)
  return fault.lasts < (riddenOut ? etcdOutageLimit - nodeTimeout / 2 : nodeTimeout / 2)
}

function* blameIsTrue(record: SimulatedRun): Breaches {
  const { scenario, trace } = record
  for (const { at, attempt, verdict } of verdicts(trace)) {
    if (verdict.outcome._tag !== "Failed" || verdict.outcome.error._tag !== "NodeLostError") continue
    const { node } = verdict.outcome.error
    const touches = (fault: NodeFault) =>
      "node" in fault
        ? fault._tag !== "CrashRank" && hostName(fault.node) === node
        : fault._tag === "StoreOutage" ||
          fault.nodes.some((each) => hostName(each) === node || (scenario.store === "hosted" && each === 0))
    // A node that comes back from a partition may be the first to speak, and cannot know which side was cut off.
    const confusing = (fault: NodeFault) => fault._tag === "Partition" && fault.at + fault.lasts <= at
    const excuses = scenario.faults.filter((fault) => fault.at <= at && !isHarmless(fault, record))
    if (!excuses.some((fault) => touches(fault) || confusing(fault)))
      yield `attempt ${attempt} blames ${node}, to which nothing happened`
  }
}

function* jobEnds(record: SimulatedRun): Breaches {
  const { run, scenario } = record
  if (run.exit === undefined || Exit.isFailure(run.exit)) return yield "the nodes did not all end"
  if (run.leftFibers + run.leftTimers > 0) yield `${run.leftFibers} fibers and ${run.leftTimers} timers were left`
  const { faults, maxRestarts, minNodes, starts, store } = scenario
  const serious = faults.filter((fault) => !isHarmless(fault, record))
  const struck = new Set(
    serious.flatMap((fault) => ("node" in fault ? [fault.node] : "nodes" in fault ? fault.nodes : []))
  )
  const canFinish =
    starts.length - struck.size >= minNodes &&
    (serious.length === 0 || maxRestarts >= 100) &&
    !(store === "hosted" && struck.has(0)) &&
    // These faults may rightly end a job that has enough nodes, since some may not have come yet.
    !serious.some(({ _tag }) => _tag === "StoreOutage" || _tag === "Signal" || _tag === "BreakDevice")
  for (const [node, exit] of run.exit.value.entries()) {
    if (Exit.isFailure(exit) && Cause.isDie(exit.cause)) yield `${hostName(node)} died of ${Cause.pretty(exit.cause)}`
    if (Exit.isFailure(exit) && canFinish && !struck.has(node))
      yield `${hostName(node)} failed, though the job could finish`
    if (
      Exit.isSuccess(exit) &&
      exit.value.some((result, rank) => result !== undefined && result !== rank + exit.value.length)
    ) {
      yield `${hostName(node)} has wrong results`
    }
  }
}

export const nodeViolationsIn = (record: SimulatedRun): Array<string> => [
  ...new Set(
    [oneLiveAttemptOnAll, noLateCommit, noRankHeldTwice, oneVerdictAndBudget, blameIsTrue, jobEnds].flatMap(
      (invariant) => [...invariant(record)]
    )
  )
]
