/* What the checks of liveness, progress and output share. */
import * as Duration from "effect/Duration"
import type * as Effect from "effect/Effect"
import { ranksThat } from "../../../../errors/format.js"
import { placeIn } from "../../../../errors/frames.js"
import { WorkerHealthCheckTimeoutError } from "../../../../errors/worker.js"
import type { Inspected } from "../../../../services/WorkerGroup.js"
import { living, type RankState, rankNumbers, shareStacks } from "../../engine/ranks.js"
import type { Watch } from "../../engine/rule.js"

/** How long a rank that says `Exiting` is excused: Python ends the probe before it frees a model or closes a device. */
export const exitMillis = 60_000

/** When the rank last gave the sign that is looked for. Undefined excuses the rank. */
export type LastSign = (rank: RankState) => number | undefined

/** The oldest of the living ranks' last signs, unless all are excused. */
export const oldestSign = (watch: Watch, lastSign: LastSign): number | undefined => {
  const times = living(watch.ranks).flatMap((rank) => lastSign(rank) ?? [])
  return times.length === 0 ? undefined : times.reduce((a, b) => Math.min(a, b))
}

/** The living ranks that have given no sign for this long. */
export const silentFor = (watch: Watch, lastSign: LastSign, limit: Duration.Duration): ReadonlyArray<number> => {
  const [now, millis] = [watch.now(), Duration.toMillis(limit)]
  return rankNumbers(living(watch.ranks).filter((rank) => now >= (lastSign(rank) ?? Number.POSITIVE_INFINITY) + millis))
}

export const describeStates = (ranks: ReadonlyArray<number>, seen: ReadonlyArray<Inspected>): string | undefined => {
  const inState = (state: Inspected["state"]) =>
    seen.filter((one) => one.state === state && ranks.includes(one.rank)).map(({ rank }) => rank)
  const [stopped, stuck] = [inState("stopped"), inState("uninterruptible")]
  if (stopped.length > 0) return `${ranksThat(stopped, "is", "are")} stopped by a signal`
  return stuck.length > 0 ? `${ranksThat(stuck, "is", "are")} stuck in the kernel, as on a disk or a driver` : undefined
}

/** Where the ranks are, if that is one place. */
const describePlace = (ranks: ReadonlyArray<number>, seen: ReadonlyArray<Inspected>): string | undefined => {
  const [place, ...others] = new Set(
    seen.filter(({ rank }) => ranks.includes(rank)).map(({ stack }) => placeIn(stack ?? ""))
  )
  return place !== undefined && others.length === 0 ? `in ${place}` : undefined
}

interface Silence {
  readonly check: WorkerHealthCheckTimeoutError["check"]
  readonly timeout: Duration.Duration
  readonly lastSign: LastSign
  /** By default, the ranks whose last sign is `timeout` old. */
  readonly late?: ReadonlyArray<number>
  /** When the silence began. By default, at the oldest last sign. */
  readonly since?: number
}

/** Ranks that stop at one place do so moments apart, so those that are nearly as late, with an equal stack, count too. */
export const failSilent = (watch: Watch, silence: Silence): Effect.Effect<void> => {
  const { check, lastSign, timeout } = silence
  const { late = silentFor(watch, lastSign, timeout), since = oldestSign(watch, lastSign) ?? watch.now() } = silence
  const elapsed = watch.elapsed(since)
  const nearly = new Set(silentFor(watch, lastSign, Duration.millis(Duration.toMillis(timeout) / 2)))
  const withStacks = (seen: ReadonlyArray<Inspected>) => {
    const shared = shareStacks(seen).filter(({ ranks }) => ranks.some((rank) => late.includes(rank)))
    const alike = shared.flatMap(({ ranks }) => ranks.filter((rank) => nearly.has(rank)))
    const ranks = [...new Set([...late, ...alike])].sort((a, b) => a - b)
    const hint = describeStates(ranks, seen) ?? describePlace(ranks, seen)
    return new WorkerHealthCheckTimeoutError({ ranks, check, elapsed, timeout, hint })
  }
  return watch.fail(withStacks([]), { withStacks })
}
