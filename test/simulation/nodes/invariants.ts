import * as Cause from "effect/Cause"
import * as Exit from "effect/Exit"
import type { JobError } from "../../../src/errors/job.js"
import { stored } from "../../../src/layers/rendezvous/cluster/records.js"
import { oneLiveAttempt } from "../../../src/programs/testing/invariants.js"
import type { VirtualRun } from "../../../src/programs/testing/virtualTime.js"
import { isCharged } from "../../../src/services/Rendezvous.js"
import { hostName, type NodeObservation } from "./run.js"
import {
  etcdOutageLimit,
  gracePeriod,
  isStoreFault,
  type NodeFault,
  type NodeScenario,
  nodeTimeout
} from "./scenario.js"

interface SimulatedRun {
  readonly scenario: NodeScenario
  readonly trace: ReadonlyArray<NodeObservation>
  readonly run: VirtualRun<ReadonlyArray<Exit.Exit<ReadonlyArray<unknown>, JobError>>, never>
}
type Breaches = Generator<string, void, void>

const oneLiveAttemptOnAll = ({ trace }: SimulatedRun) =>
  oneLiveAttempt({
    trace: trace.filter(
      (entry) => entry._tag !== "Fenced" && entry._tag !== "WriteRefused" && entry._tag !== "AgentEnded"
    )
  })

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

/** The verdicts that came from the store. A node that lost the store, was cut off or could not wait, makes up its own. */
const verdicts = ({ scenario: { faults }, trace }: SimulatedRun) =>
  trace.flatMap((entry) => {
    if (entry._tag !== "AttemptDecided") return []
    const error = entry.verdict.outcome._tag === "Failed" ? entry.verdict.outcome.error : undefined
    const isOwnVerdict =
      error?._tag === "NodeLostError" && error.node === hostName(entry.node) && error.reason.includes("cut off")
    const ranOutOfPatience =
      entry.verdict.outcome._tag === "Interrupted" &&
      faults.some((fault) => fault._tag === "Signal" && fault.node === entry.node && fault.at + 3000 <= entry.at)
    return error?._tag === "StoreLostError" || isOwnVerdict || ranOutOfPatience ? [] : [entry]
  })

function* oneVerdictAndBudget(record: SimulatedRun): Breaches {
  const { scenario, trace } = record
  const first = new Map<number, string>()
  const jobOf = new Map(trace.flatMap((entry) => (entry._tag === "JobStarted" ? [[entry.node, entry.runId]] : [])))
  const spent = new Map<string | undefined, number>()
  for (const { attempt, node, verdict } of verdicts(record)) {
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
  if (fault._tag === "Compaction") return true
  if (!("lasts" in fault) || scenario.faults.length > 1 || fault._tag === "SilentWatches") return false
  if (fault._tag === "SlowStore") return fault.delay <= 250 || fault.lasts < nodeTimeout / 2
  if (isStoreFault(fault)) return fault.lasts < etcdOutageLimit - nodeTimeout / 2
  const riddenOut = fault._tag === "StoreOutage" && !splitsStart(trace, fault.at + fault.lasts)
  return fault.lasts < (riddenOut ? etcdOutageLimit - nodeTimeout / 2 : nodeTimeout / 2)
}

function* blameIsTrue(record: SimulatedRun): Breaches {
  const { scenario } = record
  for (const { at, attempt, verdict } of verdicts(record)) {
    if (verdict.outcome._tag !== "Failed" || verdict.outcome.error._tag !== "NodeLostError") continue
    const { node } = verdict.outcome.error
    const touches = (fault: NodeFault) =>
      "node" in fault
        ? fault._tag !== "CrashRank" && hostName(fault.node) === node
        : !("nodes" in fault) ||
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
    !serious.some(({ _tag }) => _tag === "StoreOutage" || _tag === "Signal" || _tag === "BreakDevice") &&
    !serious.some(isStoreFault)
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

const endOf = ({ trace }: SimulatedRun, node: number) =>
  trace.find((entry) => entry._tag === "AgentEnded" && entry.node === node)?.at ?? Number.POSITIVE_INFINITY

/** What a node may take, beyond a deadline, to stop its workers and to leave the store. */
const leavingMillis = 6000

/** Until a node has joined there is no supervisor. The command itself hears the signal then. */
function* signalEndsNode(record: SimulatedRun): Breaches {
  for (const fault of record.scenario.faults) {
    if (fault._tag !== "Signal") continue
    const joined = record.trace.find(({ _tag, node }) => _tag === "JobStarted" && node === fault.node)
    if (joined && endOf(record, fault.node) > Math.max(fault.at, joined.at) + gracePeriod + leavingMillis)
      yield `${hostName(fault.node)} outlasted its grace period`
  }
}

/** A node ends once a write that it needs has been refused for the store timeout. It needs no coordinator to train. */
function* refusalEndsNode(record: SimulatedRun): Breaches {
  const { scenario, trace } = record
  const fault = scenario.faults.find(isStoreFault)
  for (const node of scenario.starts.keys()) {
    const refusals = trace.filter(
      (entry) => entry._tag === "WriteRefused" && entry.node === node && !entry.key.includes("/steward/")
    )
    // A write in the fault's first moments may have been applied.
    const counted = refusals.filter(({ at }) => fault && at > fault.at + 1000)
    // A node that has yet to join stops writing while it waits for an abandoned job's id, and then begins again.
    const joinedAt = trace.find((entry) => entry._tag === "JobStarted" && entry.node === node)?.at ?? Infinity
    const first = counted.findLast(
      ({ at }, index) => index === 0 || (at < joinedAt && at > counted[index - 1].at + nodeTimeout)
    )
    const deadline = (first?.at ?? 0) + etcdOutageLimit + leavingMillis
    if (!first || !fault || fault.at + fault.lasts < deadline || endOf(record, node) <= deadline) continue
    const wasWaiting =
      first.at < joinedAt && joinedAt > deadline && counted.every(({ at }) => at < first.at + etcdOutageLimit)
    if (wasWaiting) continue
    // A node that was cut off from the store meanwhile may have learnt late that the job went on.
    if (refusals.some(({ at }) => at > deadline) || scenario.faults.every((other) => !("nodes" in other)))
      yield `${hostName(node)} outlasted the store timeout, with its writes refused`
  }
}

const invariants = [
  oneLiveAttemptOnAll,
  noLateCommit,
  noRankHeldTwice,
  oneVerdictAndBudget,
  blameIsTrue,
  jobEnds,
  signalEndsNode,
  refusalEndsNode
]

export const nodeViolationsIn = (record: SimulatedRun): Array<string> => [
  ...new Set(invariants.flatMap((invariant) => [...invariant(record)]))
]
