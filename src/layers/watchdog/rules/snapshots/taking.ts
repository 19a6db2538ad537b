/** Orders one snapshot after another, for as long as the ranks make steps. */
import * as Clock from "effect/Clock"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import type { SnapshotPlan, SnapshotTaken } from "../../../../services/protocol/snapshot.js"
import type { HolderError } from "../../../../services/SnapshotStore.js"
import { type Context, ofNode } from "./context.js"
import type { Held } from "./held.js"
import type { Meeting } from "./meetings.js"
import { firstPace, intervalOf, withSample } from "./pacing.js"
import { makeRoom } from "./room.js"

/** One failure of a node's memory may only mean that the node or a rank is dying. */
const failuresForDisk = 3

/** After a failure, an attempt that lasts as long as the last one gets this many snapshots, whatever they cost. */
const fewestInAttempt = 4

const most = (values: ReadonlyArray<number>) => values.reduce((a, b) => Math.max(a, b), Number.NEGATIVE_INFINITY)
const least = (values: ReadonlyArray<number>) => -most(values.map((value) => -value))
const allAlike = <A>(values: ReadonlyArray<A>) => values.every((value) => value === values[0])

interface Steps {
  /** Where the ranks begin. */
  readonly start: number
  readonly held: Held
  /** Why no snapshot can stay in memory. */
  readonly obstacle: string | undefined
  /** Hears of each plan before the ranks do. */
  readonly expect: (serial: number, meeting: Meeting<SnapshotTaken>) => void
}

/** Returns once the last snapshot is on disk or cannot get there, or a rank has left its loop. */
export const takeSnapshots = Effect.fnUntraced(function* (context: Context, { expect, held, obstacle, start }: Steps) {
  const { folder, history, meetings, warn, watch } = context
  const { nodes, number: attempt, worldSize } = watch.attempt
  const room = makeRoom(context)
  const beganAt = watch.now()
  let inMemory = true
  let sharing = true
  let failures = 0
  let last: ReadonlyArray<SnapshotTaken> = []
  /** The earliest step of the next snapshot, and whether it is to be at that very step. */
  let next = { step: start, gap: 1, atOnce: false }

  const partsByNode = () => nodes.map((_, node) => ofNode(watch, node, last).flatMap(({ parts }) => parts))

  const useDisk = (reason: string) => {
    inMemory = false
    return warn("disk", `snapshots go to disk, where they cost more and so are taken less often: ${reason}`)
  }
  const noteFailure = ({ message }: HolderError) => (++failures >= failuresForDisk ? useDisk(message) : Effect.void)

  /** Without `spares`, there is no room. */
  const makeWay = Effect.gen(function* () {
    const kept = yield* held.tend(inMemory && room.needsBuffers())
    const found = inMemory && last.length > 0 ? yield* room.find(kept, partsByNode()) : "later"
    if (found !== "later" && "lack" in found) yield* useDisk(found.lack)
    return { kept, spares: found !== "later" && "spares" in found ? found.spares : undefined }
  }).pipe(Effect.catchAll((error) => Effect.as(noteFailure(error), { kept: [], spares: undefined })))

  const interval = (to: SnapshotPlan["to"]) => {
    if (to !== "nowhere" && to !== history.pacedFor) Object.assign(history, { pace: firstPace, pacedFor: to })
    const uptime = Math.max(history.lastUptime ?? Number.POSITIVE_INFINITY, watch.now() - beganAt)
    return intervalOf(history.pace, Math.min(Duration.toMillis(watch.settings.persistEvery), uptime / fewestInAttempt))
  }

  const order = Effect.fnUntraced(function* (serial: number) {
    const { kept: headers, spares } = yield* makeWay
    const isLast = last.some((taken) => taken.last)
    const to = !inMemory ? "disk" : spares ? "memory" : isLast ? "disk" : "nowhere"
    const steps = interval(to)
    const step = next.step + (next.atOnce ? 0 : Math.max(next.gap, steps))
    // The first plan only measures, and the snapshot itself follows at the same step.
    const gap = to === "nowhere" && last.length === 0 ? 0 : steps
    const kept = headers.flatMap((header) => (header.attempt === attempt ? header.serial : []))
    const meeting = yield* meetings.open<SnapshotTaken>(`the snapshot of step ${step}`)
    expect(serial, meeting)
    for (const [node, { firstRank, size }] of nodes.entries()) {
      for (let local = 0; local < size; local++) {
        const rank = firstRank + local
        const slice = to === "disk" ? { index: rank, of: worldSize } : { index: local, of: size }
        const plan = { serial, step, gap, to, slice, sharing, kept, spare: spares?.[node]?.[local] } as const
        yield* meetings.answer([rank], { _tag: "SnapshotPlan", ...plan })
      }
    }
    return { to, gap, taken: yield* meeting.all } as const
  })

  const notePace = () => {
    const [costs, stepTimes] = [last.flatMap(({ cost }) => cost ?? []), last.flatMap(({ stepTime }) => stepTime ?? [])]
    if (costs.length < worldSize || stepTimes.length < worldSize) return
    // A rank that is ahead waits for the others, so only the shortest wait is the snapshot's doing.
    const sample = { cost: most(costs) + least(last.map(({ waited }) => waited)), stepTime: most(stepTimes) }
    history.pace = withSample(history.pace, sample, watch.settings.snapshotOverhead)
  }

  /** Whether the snapshot now stands. */
  const accept = Effect.fnUntraced(function* (serial: number, step: number, to: SnapshotPlan["to"]) {
    const failure = last.find((taken) => taken.failure !== undefined)?.failure
    const differs = !allAlike(last.map(({ fingerprint }) => fingerprint))
    if (differs) sharing = false
    if (failure !== undefined) {
      yield* to === "disk"
        ? warn("persist", `the snapshot of step ${step} was not saved: ${failure}`)
        : useDisk(failure)
      return false
    }
    if (to === "nowhere" || differs || last.some(({ torn }) => torn)) return false
    if (to === "disk") {
      held.supersede(step)
      history.persistedAt = yield* Clock.currentTimeMillis
      return true
    }
    const header = { attempt, serial, step, worldSize, metrics: last[0]?.metrics ?? {} }
    return yield* Effect.matchEffect(held.add(header, partsByNode()), {
      onFailure: (error) => Effect.as(noteFailure(error), false),
      onSuccess: () => Effect.succeed(true)
    })
  })

  if (obstacle !== undefined) yield* useDisk(obstacle)
  for (let serial = 1; ; serial++) {
    const { gap, taken, to } = yield* order(serial)
    if (taken === undefined) return
    last = taken
    const step = most(taken.map((it) => it.step))
    const isEven = allAlike(taken.map((it) => it.step))
    if (!isEven) yield* warn("uneven", "the ranks do not make the same steps, so some snapshots are left out")
    const wasSharing: boolean = sharing
    const stands = isEven && (yield* accept(serial, step, to))
    if (stands) {
      failures = 0
      notePace()
      if (folder.snapshots && step > start) folder.snapshots.advanced = true
    }
    next = { step, gap, atOnce: gap === 0 }
    if (!taken.some((it) => it.last)) continue
    // One that was pieced together from ranks that differ is taken again.
    if (stands || (to === "disk" && sharing === wasSharing) || !isEven) return yield* held.persistNow
  }
})
