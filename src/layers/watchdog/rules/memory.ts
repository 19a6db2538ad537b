import * as Effect from "effect/Effect"
import { formatDuration, formatMegabytes } from "../../../errors/format.js"
import { categoryOf } from "../../../errors/traits.js"
import { type Outcome, withNote } from "../../../services/Attempt.js"
import type { WorkerEvent } from "../../../services/WorkerGroup.js"
import { withMemory } from "../engine/rule.js"

type Reading = Extract<WorkerEvent, { _tag: "Measured" }> & { readonly at: number }

interface History {
  readonly last: Reading
  /** The latest readings that were each `growth.step` above the one before. */
  readonly highs: ReadonlyArray<Reading>
  /** The same for all that is in use on its node, which shows a leak in a loader's smaller processes. */
  readonly nodeHighs: ReadonlyArray<Reading>
}

/** Growth is warned of after so many new highs, if less than `free` of the limit is left and would go `within` that time. */
const growth = { step: 1.02, highs: 4, free: 0.25, within: 12 * 3_600_000 }

/** The journal gets the readings at most this often, and more rarely in a long or a large job. */
const recording = { least: 1000, most: 30_000, shareOfUptime: 0.1, perRank: 25 }

const size = (bytes: number) => formatMegabytes(bytes / 1e6)

const ofNode = (reading: Reading): Reading => ({ ...reading, bytes: reading.limit - reading.free })

const highsWith = (highs: History["highs"], reading: Reading) => {
  const top = highs.at(-1)?.bytes ?? 0
  if (reading.bytes < 0.9 * top) return [reading]
  return reading.bytes < growth.step * top ? highs : [...highs, reading].slice(-growth.highs)
}

const describeGrowth = (what: string, highs: History["highs"], last: Reading, host: string) => {
  const [first] = highs
  if (first === undefined || highs.length < growth.highs || last.free > growth.free * last.limit) return undefined
  const millis = last.at - first.at
  // The node's other ranks most likely grow too.
  const left = (millis * last.free) / Math.max(last.bytes - first.bytes, first.free - last.free)
  if (!(left >= 0 && left < growth.within)) return undefined
  return `the memory ${what} grew from ${size(first.bytes)} to ${size(last.bytes)} in ${formatDuration(millis)}. On ${host}, ${size(last.free)} of ${size(last.limit)} are left, which lasts about ${formatDuration(left)} at this rate`
}

/** Records each rank's memory, warns of growth toward the limit, and gives a kill its last reading. */
export const memory = withMemory<History>((watch, histories) => {
  const warnedHosts = new Set<string>()
  let pending = false
  let dueAt = 0

  const record = Effect.suspend(() => {
    if (!pending) return Effect.void
    const { least, most, perRank, shareOfUptime } = recording
    pending = false
    dueAt = watch.now() + Math.max(least, Math.min(most, shareOfUptime * watch.now()), perRank * watch.ranks.length)
    const bytes = watch.ranks.map((rank) => histories.get(rank)?.last.bytes)
    const megabytes = bytes.map((each) => (each === undefined ? null : Math.round(each / 1e6)))
    return watch.record({ _tag: "Memory", attempt: watch.attempt.number, megabytes })
  })

  const withReading = (outcome: Outcome): Outcome => {
    if (outcome._tag !== "Failed") return outcome
    const { error } = outcome
    const isKill = error._tag === "WorkerExitedError" && (error.signal === "SIGKILL" || error.code === 137)
    const rank = watch.ranks[error.ranks[0] ?? -1]
    const last = rank && histories.get(rank)?.last
    if (last === undefined || !(isKill || categoryOf(error) === "out-of-memory")) return outcome
    const note = `At the last reading, rank ${last.rank} had ${size(last.bytes)} of memory, and ${size(last.free)} of its node's ${size(last.limit)} were free.`
    return withNote(outcome, note)
  }

  return {
    on: {
      Measured: (event) => {
        const rank = watch.ranks[event.rank]
        if (rank === undefined) return Effect.void
        const last = { ...event, at: watch.now() }
        const before = histories.get(rank)
        const highs = highsWith(before?.highs ?? [], last)
        const nodeHighs = highsWith(before?.nodeHighs ?? [], ofNode(last))
        histories.set(rank, { last, highs, nodeHighs })
        // The other ranks' readings come at about the same moment.
        if (!pending && last.bytes !== before?.last.bytes) {
          watch.alarm("memory", Math.max(dueAt, last.at + 100), record)
          pending = true
        }
        if (warnedHosts.has(rank.host)) return Effect.void
        const own = describeGrowth(`of rank ${rank.rank}`, highs, last, rank.host)
        const warning = own ?? describeGrowth("in use", nodeHighs, ofNode(last), rank.host)
        if (warning === undefined) return Effect.void
        warnedHosts.add(rank.host)
        return watch.warn("memory", warning, { ranks: own === undefined ? [] : [rank.rank] })
      }
    },
    conclude: (outcome) => Effect.as(record, withReading(outcome))
  }
})
