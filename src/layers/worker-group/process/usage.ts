/** What a rank's processes use of their machine. */
import * as Effect from "effect/Effect"
import type { Inspected, WorkerEvent } from "../../../services/WorkerGroup.js"
import { nearestMemoryLimit } from "../../platform/cgroup.js"
import { processInfo, residentBytes, transferredBytes, withDescendants } from "../../platform/procfs.js"
import type { Rank } from "./rank.js"

export const usageOf = ({ process }: Rank): Inspected["usage"] => {
  const family = [...withDescendants([process.pid])].flatMap((pid) => processInfo(pid) ?? [])
  return {
    cpu: family.reduce((sum, { cpu }) => sum + cpu, 0),
    io: family.reduce((sum, { pid }) => sum + transferredBytes(pid), 0),
    inKernel: family.some(({ state }) => state === "D")
  }
}

/** Finding a rank's children costs more than reading their memory, so it is done ever more rarely. */
const findsChildren = (reading: number) => reading < 2 || reading % 8 === 3

/** The pause between readings doubles while nothing changes. */
const pauses = { least: 1000, most: 8000 }

/** A smaller change, of the rank's memory or of the share that its node has left, is not worth an event. */
const leastChange = 0.01

/**
 * Keeps reading each rank's memory. It is that of its largest process: a loader's forks share most of theirs, and
 * what each has to itself takes too long to count.
 */
export const measureMemory = Effect.fnUntraced(function* (
  ranks: ReadonlyArray<Rank>,
  emit: (event: WorkerEvent) => void
) {
  const known = ranks.map((rank) => ({ rank, pids: [rank.process.pid], bytes: 0 }))
  let free = 0
  let pause = pauses.least
  for (let reading = 0; ; reading++) {
    yield* Effect.sleep(pause)
    pause = Math.min(2 * pause, pauses.most)
    const room = nearestMemoryLimit()
    const roomChanged = Math.abs(room.free - free) >= leastChange * room.limit
    if (roomChanged) free = room.free
    for (const each of known.filter(({ rank }) => !rank.exited)) {
      if (findsChildren(reading)) each.pids = [...withDescendants([each.rank.process.pid])]
      const bytes = Math.max(...each.pids.map(residentBytes))
      const changed = Math.abs(bytes - each.bytes) >= leastChange * each.bytes
      if (bytes === 0 || !(changed || roomChanged)) continue
      if (changed) each.bytes = bytes
      pause = pauses.least
      emit({ _tag: "Measured", rank: each.rank.rank, bytes: each.bytes, ...room })
    }
  }
})
