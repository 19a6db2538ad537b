/** How a snapshot in memory becomes a checkpoint. Each node writes its own parts. */
import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import type { Journal } from "../../../../services/Journal.js"
import { type Holder, type HolderError, idOf } from "../../../../services/SnapshotStore.js"
import { type Place, readCatalog, verify } from "../../../checkpoint-store/catalog.js"
import { stepOf } from "../../../checkpoint-store/format.js"
import type { CheckpointOptions } from "../../../checkpoint-store/settings.js"
import { openWriter, workFolder } from "../../../checkpoint-store/writer.js"
import type { Opened } from "../checkpoints/checkpointing.js"
import { type Folder, refusingRivals } from "../checkpoints/folder.js"
import { cutFor, newestWhole, type Whole } from "./inventory.js"

type Around = <A>(call: Effect.Effect<A, HolderError>, file: string) => Effect.Effect<A, HolderError>

const writeParts = (holders: ReadonlyArray<Holder>, whole: Whole, staged: string, around: Around) => {
  const id = idOf(whole.header)
  const byNode = holders.map((): Array<Whole["own"][number]> => [])
  for (const part of [...whole.own, ...cutFor(whole, 0)]) byNode[part.nodes[0] ?? 0]?.push(part)
  const writeAll = Effect.fnUntraced(function* (holder: Holder, node: number) {
    for (const { name, size } of byNode[node] ?? []) {
      const file = `${staged}/${name}`
      let offset = 0
      do offset = (yield* around(holder.write({ id, name, file, offset }), file)).offset
      while (offset < size)
    }
  })
  return Effect.forEach(holders, writeAll, { concurrency: "unbounded", discard: true })
}

const aboutOf = ({ header: { metrics, step, worldSize } }: Whole) => ({
  step,
  metrics,
  worldSize,
  snapshot: true as const
})

/** In an attempt. No rank need wait for it, so a stalled disk is only warned of. */
export const persist = Effect.fnUntraced(function* (folder: Folder, holders: ReadonlyArray<Holder>, whole: Whole) {
  const beganAt = folder.watch.now()
  const writer = yield* folder.writer
  const staged = yield* writer.stage
  const { entry, purge } = yield* writeParts(holders, whole, staged, folder.watching).pipe(
    Effect.zipRight(folder.commit(writer, staged, aboutOf(whole), beganAt)),
    Effect.tapError(() => writer.discard(staged))
  )
  yield* folder.exclusive(purge)
  return entry
})

export const notSaved = (step: number, { message }: { readonly message: string }): string =>
  `the snapshot of step ${step} was not saved to disk: ${message}`

const hasAsNew = Effect.fnUntraced(function* (place: Place, step: number) {
  const newest = (yield* readCatalog(place)).entries.findLast(({ snapshot }) => snapshot)
  return (
    newest !== undefined && stepOf(newest.name) >= step && Either.isRight(yield* verify(place, newest.name, "sizes"))
  )
})

/** After the job's last attempt. It deletes no checkpoint: this snapshot may be what the job failed of. */
export const persistAtEnd = Effect.fnUntraced(function* (
  { claimant, place }: Opened,
  options: CheckpointOptions,
  holders: ReadonlyArray<Holder>,
  record: Journal["Type"]["record"]
) {
  const none = () => ({ snapshots: [] })
  const whole = newestWhole(
    yield* Effect.forEach(holders, (it) => Effect.orElseSucceed(it.list({}), none), { concurrency: "unbounded" })
  )
  const warn = (message: string) => record({ _tag: "Notice", level: "warning", topic: "snapshot", message })
  if (whole === undefined)
    return yield* warn("the last snapshot was not saved to disk: parts of it were lost with their nodes")
  const { attempt, metrics, step } = whole.header
  const work = workFolder(place)
  const save = Effect.gen(function* () {
    const clock = yield* Effect.clock
    const beganAt = clock.unsafeCurrentTimeMillis()
    const claim = claimant && refusingRivals(place, claimant.claim)
    const own = { keep: undefined, damaged: new Map(), claim, sparesWriters: true, onTrouble: warn }
    const writer = yield* openWriter(place, work, { ...options, ...own })
    const staged = yield* writer.stage
    yield* writeParts(holders, whole, staged, (call) => call)
    const { bytes, entry } = yield* writer.commit(staged, { ...aboutOf(whole), attempt })
    const [path, millis] = [`${place.directory}/${entry.name}`, clock.unsafeCurrentTimeMillis() - beganAt]
    yield* record({ _tag: "CheckpointCommitted", attempt, step, path, metrics, bytes, millis })
  })
  yield* Effect.catchAll(Effect.unlessEffect(save, hasAsNew(place, step)), (error) => warn(notSaved(step, error)))
  yield* Effect.ignore(place.storage.remove(work))
})
