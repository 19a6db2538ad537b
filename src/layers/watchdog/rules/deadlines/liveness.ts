import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import { formatDuration, ranksThat } from "../../../../errors/format.js"
import { type RankState, shareStacks } from "../../engine/ranks.js"
import { withMemory } from "../../engine/rule.js"
import { describeStates, exitMillis, failSilent, type LastSign, oldestSign, silentFor } from "./silentRanks.js"

/** Ranks with a connection must give signs of life. */
export const liveness = withMemory<number>((watch, warnedAt) => {
  const limit = () => watch.settings.healthCheckTimeout
  const excusedUntil = new Map<number, number>()
  let watching = false

  /** A rank that reads its device's record does so at Regroup's request, and may be unable to speak meanwhile. */
  const lastSign: LastSign = ({ client, heardAt, position, rank, sections }) =>
    client === undefined || sections > 0 || position?.reading
      ? undefined
      : Math.max(heardAt, excusedUntil.get(rank) ?? 0)

  /** Each silence gets one warning. */
  const lastSignUnwarned: LastSign = (rank) => ((warnedAt.get(rank) ?? -1) >= rank.heardAt ? undefined : lastSign(rank))

  /** Messages give the whole silence, with the time that was excused. */
  const silentSince = (ranks: ReadonlyArray<number>) =>
    ranks.reduce((first, rank) => Math.min(first, watch.ranks[rank]?.heardAt ?? first), watch.now())

  const fail = (late: ReadonlyArray<number>, timeout: Duration.Duration) =>
    failSilent(watch, { check: "liveness", timeout, lastSign, late, since: silentSince(late) })

  const warn = (ranks: ReadonlyArray<number>) => {
    const elapsed = watch.elapsed(silentSince(ranks))
    for (const rank of ranks.flatMap((rank) => watch.ranks[rank] ?? [])) warnedAt.set(rank, watch.now())
    return watch.inspect(ranks, (seen) => {
      const silence = `${ranksThat(ranks, "has", "have")} shown no sign of life for ${formatDuration(elapsed)}`
      const message = [silence, describeStates(ranks, seen)].filter(Boolean).join("; ")
      return watch.warn("silence", message, { ranks, stacks: shareStacks(seen) })
    })
  }

  const warnOfNextSilence = (since = 0): void =>
    watch.deadline({
      key: "silence",
      since,
      movedAt: () => oldestSign(watch, lastSignUnwarned),
      limit: () => watch.settings.hangWarn,
      expire: (hangWarn) => {
        warnOfNextSilence()
        return warn(silentFor(watch, lastSignUnwarned, hangWarn))
      }
    })

  /** A rank that loads or exits is excused because it is busy. That does not cover one that is stopped for the whole limit. */
  const pollIfStopped = (state: RankState, stoppedAt?: number): void => {
    const { rank } = state
    const millis = Duration.toMillis(limit())
    const again = (at?: number) => Effect.sync(() => pollIfStopped(state, at))
    const poll = Effect.suspend(() => {
      const now = watch.now()
      if (now >= (excusedUntil.get(rank) ?? 0) || state.client === undefined) return Effect.void
      // A wrapper may live on, and speak for the rank.
      if (state.sections > 0 || now - state.heardAt < millis / 2) return again()
      return watch.inspect([rank], ([seen]) => {
        if (seen?.state !== "stopped") return again()
        const wait = { since: stoppedAt ?? watch.now(), limit: limit() }
        return watch.due(wait) === "expire" ? fail([rank], wait.limit) : again(wait.since)
      })
    })
    watch.alarm(`excused ${rank}`, watch.now() + millis / 4, poll)
  }

  const excuse = (state: RankState) =>
    Effect.sync(() => {
      excusedUntil.set(state.rank, watch.now() + exitMillis)
      pollIfStopped(state)
    })

  const begin = (since: number, pid: number | undefined) => {
    watching = true
    watch.deadline({
      key: "liveness",
      since,
      movedAt: () => oldestSign(watch, lastSign),
      limit,
      expire: (timeout) => fail(silentFor(watch, lastSign, timeout), timeout)
    })
    // A fiber sends no heartbeats unless a limit needs them, so its silence means nothing.
    if (pid !== undefined) warnOfNextSilence(since)
  }

  /** The deadlines may have been put off for the whole of the excuse. */
  const endExcuse = ({ rank, started }: RankState) =>
    Effect.sync(() => {
      if (excusedUntil.delete(rank)) begin(watch.now(), started?.pid)
    })

  const survivor = watch.ranks.find(({ client }) => client !== undefined)
  if (survivor !== undefined) begin(0, survivor.started?.pid)

  return {
    said: {
      Hello: ({ pid }, { rank }) =>
        Effect.sync(() => {
          excusedUntil.delete(rank)
          if (!watching) begin(watch.now(), pid)
        }),
      Loading: ({ done }, from) => (done ? endExcuse(from) : excuse(from)),
      Exiting: (_, from) => excuse(from)
    }
  }
})
