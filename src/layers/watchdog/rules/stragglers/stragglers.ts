import * as Effect from "effect/Effect"
import { formatPercent } from "../../../../errors/format.js"
import { worldGroup } from "../../../../services/protocol/collective.js"
import type { RankState } from "../../engine/ranks.js"
import { perAttempt, type Watch } from "../../engine/rule.js"
import { aboveTheOthers, LatenessLedger, type Straggler } from "./lateness.js"

/** The shortest stretch that makes one sample of arrival times, and of the probe's observations. */
const arrivalSliceMillis = 250
const probeSliceMillis = 5000
/** A change of share alone is recorded no more often than this. */
const refreshMillis = 30_000

/** A declared slow phase is no straggling. */
const excused = (rank: RankState | undefined, since: number) =>
  rank === undefined || rank.sections > 0 || rank.leftSectionAt > since

/** Lateness at Regroup's own collectives, from when each rank joined. */
const byArrival = (watch: Watch, ledger: LatenessLedger) => {
  const sizes = new Map([[worldGroup, watch.ranks.length]])
  const rounds = new Map<string, { readonly ranks: Array<number>; readonly times: Array<number> }>()
  const late = new Map<number, number>()
  let sliceAt: number | undefined

  /** Returns whether the ledger has new samples. */
  const join = (group: string, round: number, rank: number): boolean => {
    const key = `${round} ${group}`
    const now = watch.now()
    const arrivals = rounds.get(key) ?? { ranks: [], times: [] }
    arrivals.ranks.push(rank)
    arrivals.times.push(now)
    if (arrivals.ranks.length < (sizes.get(group) ?? 0)) {
      rounds.set(key, arrivals)
      return false
    }
    rounds.delete(key)
    // The first round measures how the ranks started, not how they run.
    if (sliceAt === undefined) {
      sliceAt = now
      return false
    }
    // The supervisor releases and hears ranks one after another, which itself spreads their arrivals by this much.
    const blur = 2 + 0.05 * arrivals.ranks.length
    const spread = now - (arrivals.times[0] ?? now)
    const lateness = spread > blur ? aboveTheOthers(arrivals.times) : []
    lateness.forEach((millis, index) => {
      const member = arrivals.ranks[index] ?? 0
      if (Math.abs(millis) > blur) late.set(member, (late.get(member) ?? 0) + millis)
    })
    if (now - sliceAt < arrivalSliceMillis) return false
    for (const state of watch.ranks) {
      if (!excused(state, sliceAt)) ledger.add(state.rank, late.get(state.rank) ?? 0, now - sliceAt)
    }
    late.clear()
    sliceAt = now
    return true
  }
  return { join, sizes }
}

/** Lateness at PyTorch's collectives: a slow rank is seldom found waiting in one, while its peers often are. */
const byWaiting = (watch: Watch, ledger: LatenessLedger) => {
  const seen = new Map<number, { readonly samples: number; readonly waited: number }>()
  const counts = new Map<number, number>()
  let moving = false
  let sliceAt = 0

  return (rank: number, count: number, samples: number, waited: number): boolean => {
    const before = seen.get(rank) ?? { samples: 0, waited: 0 }
    if (samples > 0) seen.set(rank, { samples: before.samples + samples, waited: before.waited + waited })
    moving ||= counts.has(rank) && counts.get(rank) !== count
    counts.set(rank, count)
    const now = watch.now()
    // One long wait is a hang, or a single slow step: it stays one sample until the collectives move again.
    if (!moving || (seen.size < watch.ranks.length && now - sliceAt < probeSliceMillis)) return false
    const members = [...seen]
    const waiting = aboveTheOthers(members.map(([, { samples, waited }]) => waited / samples))
    members.forEach(([member, { samples }], index) => {
      if (members.length < 2 || excused(watch.ranks[member], sliceAt)) return
      ledger.add(member, -(waiting[index] ?? 0) * samples, samples)
    })
    seen.clear()
    moving = false
    sliceAt = now
    return true
  }
}

export const describeStraggler = ({ rank, share }: Straggler, host: string): string =>
  `rank ${rank} on ${host} is a straggler: the others spend ${formatPercent(share)} of their time waiting for it`

/** Names the ranks that the others keep waiting for. It only ever warns. */
export const stragglers = perAttempt((watch) => {
  const attempt = watch.attempt.number
  const ledgers = [new LatenessLedger(), new LatenessLedger()] as const
  const arrivals = byArrival(watch, ledgers[0])
  const observe = byWaiting(watch, ledgers[1])
  const warned = new Set<number>()
  let recorded = { ranks: "", at: 0 }

  const review = Effect.gen(function* () {
    const all = ledgers.flatMap((ledger) => ledger.stragglers).sort((a, b) => b.share - a.share)
    const named = all.filter((one, index) => all.findIndex(({ rank }) => rank === one.rank) === index)
    const ranks = String(named.map(({ rank }) => rank).sort())
    if (ranks === recorded.ranks && (ranks === "" || watch.now() - recorded.at < refreshMillis)) return
    recorded = { ranks, at: watch.now() }
    yield* watch.record({ _tag: "Stragglers", attempt, stragglers: named })
    for (const straggler of named.filter(({ rank }) => !warned.has(rank))) {
      const { rank } = straggler
      warned.add(rank)
      const message = describeStraggler(straggler, watch.ranks[rank]?.host ?? "")
      yield* watch.warn("straggler", message, { ranks: [rank] })
    }
  })

  return {
    said: {
      OpenGroup: ({ group, ranks }) => Effect.sync(() => void arrivals.sizes.set(group, ranks.length)),
      Join: ({ group, round }, { rank }) => (arrivals.join(group, round, rank) ? review : Effect.void),
      Position: ({ samples, waited }, { position, rank }) =>
        observe(rank, position?.operations ?? 0, samples, waited) ? review : Effect.void
    }
  }
})
