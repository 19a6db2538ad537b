import * as Duration from "effect/Duration"
import { formatRanks } from "../../../../errors/format.js"
import { peerLossIn } from "../../../../errors/signatures.js"
import { WorkerExitedError } from "../../../../errors/worker.js"
import type { Inspected } from "../../../../services/WorkerGroup.js"
import { living, type RankState, rankNumbers } from "../../engine/ranks.js"
import type { Casualties, Explanation, Watch } from "../../engine/rule.js"
import { leftEarly, ofException } from "../blame/evidence.js"
import type { Facts } from "./blockages.js"
import { mismatchError, mismatchNotes, type Scene, stallError } from "./describe.js"
import { type Diagnosis, diagnose, mismatchOf } from "./diagnose.js"
import type { WaitTracker } from "./facts.js"

/** How long a rank that has closed its group may take to say why. One that is handling an exception gets less. */
const lingerMillis = { handling: 2000, silent: 10_000 }

const torchsLimit = "the timeout of torch's init_process_group or new_group"

/** A casualty that fell before it could report its wait is taken to have been in each group's last collective. */
const withLastCollectives = (facts: Facts, casualties: Casualties): Facts => {
  const members = new Map<string, Array<number>>()
  for (const [rank, { groups }] of facts.entries()) {
    for (const { group } of groups) members.get(group)?.push(rank) ?? members.set(group, [rank])
  }
  const fallen = new Set(casualties.ranks)
  return facts.map((own, rank) => {
    if (own.waits.length > 0 || !fallen.has(rank)) return own
    const waits = own.groups.map(({ count: number, group }) => {
      const ranks = group === "0" || members.get(group)?.length === facts.length ? undefined : members.get(group)
      return { _tag: "Collective", group, ranks, operation: "collective", number, source: "guess" } as const
    })
    return { ...own, status: "live", waits, since: casualties.since - (casualties.timeout?.millis ?? 0) }
  })
}

/** torch's own timeout fired, on a rank that was only waiting. */
const explainTimeout = (
  found: ReadonlyArray<Diagnosis>,
  scene: Scene,
  casualties: Casualties
): Explanation | undefined => {
  const [mismatch] = found.flatMap((one) => mismatchOf(one) ?? [])
  if (mismatch !== undefined) {
    const error = mismatchError(mismatch)
    return { error, notes: mismatchNotes(mismatch, scene), withStacks: () => error }
  }
  const isCause = (rank: number) => !casualties.ranks.includes(rank) && scene.facts[rank]?.status !== "finished"
  const stall = found
    .filter((one) => one._tag === "Stall")
    .find(({ cycle, ranks }) => cycle.length > 0 || ranks.every(isCause))
  if (stall === undefined) return undefined
  const timeout = Duration.millis(casualties.timeout?.millis ?? Math.max(0, Math.round(scene.now - stall.since)))
  const withStacks = (seen: ReadonlyArray<Inspected>) => stallError(stall, { ...scene, seen }, timeout, torchsLimit)
  return { error: withStacks([]), withStacks }
}

/** Names the peer because of which the casualties fell: one that was late, that closed its group, or that exited. */
export const explain = (watch: Watch, tracker: WaitTracker, reported: Casualties): Explanation | undefined => {
  const casualties = { ...reported, since: tracker.fellAt(reported) }
  const before = tracker.factsBefore(casualties)
  const facts = withLastCollectives(before, casualties)
  const found = diagnose(facts, casualties.since)
  const scene: Scene = { facts, now: casualties.since, seen: [], ranks: watch.ranks }
  const late = casualties.timeout && explainTimeout(found, scene, casualties)
  if (late !== undefined) return late

  const fallen = new Set(casualties.ranks)
  const others = watch.ranks.filter(({ rank }) => !fallen.has(rank))
  // Python's shutdown closes a rank's sockets too, and may last for long after that.
  const closed = living(others).filter(({ position }) => position?.phase !== undefined)
  const leavers: Array<RankState> = []
  for (const state of closed) {
    const { seen, suspect } = state.handling
    const own = seen && ofException(state, seen, 1)
    if (own?.casualty === false) {
      const notes = [`Rank ${own.rank} closed its process group while handling this, and had not exited yet.`]
      return { error: own.error, notes, patience: lingerMillis.handling, withStacks: () => own.error }
    }
    // One that was thrown out of a wait, or is handling a casualty's error, closed its group only afterwards.
    const lostPeer = own !== undefined || peerLossIn(suspect) !== undefined
    if (!lostPeer && before[state.rank]?.waits.length === 0) leavers.push(state)
  }

  const gone = [...others.filter(({ exit }) => exit?.code === 0), ...leavers]
  const behind = gone.filter(({ rank }) => found.some((one) => one.ranks.includes(rank)))
  const blamed = behind.length > 0 ? behind : gone
  if (blamed[0] === undefined || !casualties.ranks.some((rank) => watch.ranks[rank]?.position)) return undefined
  const hint = `${formatRanks(casualties.ranks)} then failed to reach it`
  const ranks = rankNumbers(blamed).toSorted((a, b) => a - b)
  const error = new WorkerExitedError({ ...leftEarly(blamed[0], hint), ranks })
  if (blamed[0].exit !== undefined) return { error, patience: 0 }
  return { error, patience: lingerMillis.silent, withStacks: () => error }
}
