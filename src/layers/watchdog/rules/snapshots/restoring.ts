/** Chooses the snapshot from which all ranks go on, and brings each rank its parts. */
import * as Effect from "effect/Effect"
import * as Option from "effect/Option"
import type { CheckpointManagerInitializationError } from "../../../../errors/checkpoint.js"
import {
  type FindSnapshot,
  type FoundSnapshot,
  ownerOf,
  type ReadablePart,
  sliceOf
} from "../../../../services/protocol/snapshot.js"
import { type Holder, HolderError, idOf } from "../../../../services/SnapshotStore.js"
import { inaccessible, readCatalog, vanished } from "../../../checkpoint-store/catalog.js"
import { readDivergence } from "../../../checkpoint-store/divergence.js"
import { stepOf } from "../../../checkpoint-store/format.js"
import { type Resumed, writeStreak } from "../../../checkpoint-store/resume.js"
import { type Context, ofNode, onEachNode } from "./context.js"
import { cutFor, type Located, newestWhole, sizeOf, type Whole } from "./inventory.js"
import { notSaved, persist } from "./persisting.js"

/** At a new world size every rank may need every part. Beyond this many bytes they go by way of the disk. */
const maxGatheredBytes = 64 * 1024 * 1024

export interface Origin {
  /** By rank. It is empty if the job starts from nothing. */
  readonly found: ReadonlyArray<FoundSnapshot>
  readonly memory?: Whole | undefined
  /** The newest that would outlive the loss of any one node. */
  readonly safe?: Whole | undefined
  readonly disk?: Resumed | undefined
  /** The step of the newest snapshot on disk, as far as the job knows. */
  readonly saved: number | null
}

type Request = typeof FindSnapshot.Type

const fromMemory = Effect.fnUntraced(function* (
  { holders, watch }: Context,
  whole: Whole,
  requests: ReadonlyArray<Request>
) {
  const { header } = whole
  const { step, worldSize } = header
  const resized = worldSize !== watch.attempt.worldSize

  const serve = Effect.fnUntraced(function* (holder: Holder, node: number) {
    const cut = cutFor(whole, node)
    const own = resized ? whole.own : ofNode(watch, node, whole.own)
    for (const { name, nodes, size } of [...own, ...cut]) {
      // Many new nodes spread over those that have the part.
      const from = holders[nodes[node % nodes.length] ?? 0]?.contact
      if (from && !nodes.includes(node)) yield* holder.copy({ header, parts: [{ name, size }], from })
    }
    const readable = (parts: ReadonlyArray<Located>, { obstacle, scratch }: Request) => {
      if (obstacle !== undefined) return new HolderError({ message: obstacle })
      if (scratch === undefined) return Effect.succeed({ parts: parts.map(({ name, size }) => ({ name, size })) })
      return holder.lend({ id: idOf(header), names: parts.map(({ name }) => name), scratch })
    }
    return yield* Effect.forEach(ofNode(watch, node, requests), (request, local) =>
      Effect.map(
        readable([...(resized ? own : own.slice(local, local + 1)), ...cut], request),
        ({ parts }): FoundSnapshot => ({ step, worldSize, inMemory: true, parts })
      )
    )
  })
  return (yield* onEachNode(holders, serve)).flat()
})

const fromDisk = ({ folder, watch }: Context, { entry, manifest }: Resumed): ReadonlyArray<FoundSnapshot> => {
  const { path, step } = folder.infoOf(entry)
  const parts = manifest.files.map(
    ({ path: name, size }): ReadablePart => ({ name, size, file: { path: `${path}/${name}`, offset: 0 } })
  )
  const slices = parts.filter(({ name }) => sliceOf(name) !== undefined)
  const own = new Map(parts.map((part) => [ownerOf(part.name), part]))
  own.delete(undefined)
  const worldSize = own.size
  const ownFor = (rank: number) => (worldSize === watch.attempt.worldSize ? [own.get(rank) ?? []].flat() : own.values())
  return watch.ranks.map(({ rank }) => ({ step, worldSize, inMemory: false, parts: [...ownFor(rank), ...slices] }))
}

/** Gives the name of the snapshot's checkpoint, which is made if there is none. */
const onDisk = Effect.fnUntraced(function* ({ folder, holders }: Context, whole: Whole) {
  const newest = (yield* readCatalog(folder.place)).entries.findLast(({ snapshot }) => snapshot)
  const isThere = newest !== undefined && stepOf(newest.name) === whole.header.step
  const { name } = isThere ? newest : yield* persist(folder, holders, whole)
  folder.forgetWriter()
  return name
})

export const findOrigin = Effect.fnUntraced(function* (
  context: Context,
  requests: ReadonlyArray<Request>
): Effect.fn.Return<Origin, CheckpointManagerInitializationError> {
  const { folder, history, holders, resumes, warn, watch } = context
  const { options, place } = folder
  const inventories = yield* Effect.orElseSucceed(
    onEachNode(holders, (holder) => holder.list({})),
    () => []
  )
  const saved = inventories.reduce((newest, it) => Math.max(newest, it.saved ?? -1), -1)
  const whole = newestWhole(inventories)
  const step = whole?.header.step ?? -1
  const failures = history.streak?.step === step ? history.streak.failures : 0
  const rollsBack = failures >= (options.rollbackAfter ?? Number.POSITIVE_INFINITY)

  const diverged = (yield* Effect.catchAll(readDivergence(place), inaccessible(place))) !== undefined

  if (whole !== undefined && step >= saved && !diverged) {
    const isBulky = whole.header.worldSize !== watch.attempt.worldSize && sizeOf(whole.own) > maxGatheredBytes
    const found = rollsBack || isBulky ? Option.none() : yield* Effect.option(fromMemory(context, whole, requests))
    const mirrored = newestWhole(inventories, 2)
    const safe = mirrored && idOf(mirrored.header) === idOf(whole.header) ? whole : mirrored
    if (Option.isSome(found)) return { found: found.value, memory: whole, safe, saved: saved < 0 ? null : saved }
    // It is rolled back as the checkpoint that it then is.
    yield* onDisk(context, whole).pipe(
      Effect.tap((name) => (rollsBack ? writeStreak(place, name, failures) : Effect.void)),
      Effect.catchAll((error) => warn("persist", notSaved(step, error)))
    )
  }

  const disk = yield* resumes.newestSnapshot
  if (disk === undefined && saved >= 0) return yield* vanished(place, saved)
  const from = disk ? stepOf(disk.entry.name) : null
  if (rollsBack || diverged) {
    const { number: attempt } = watch.attempt
    yield* Effect.ignore(
      onEachNode(holders, (holder) => holder.keep({ attempt, ids: [], saved: from, recycling: true }))
    )
    history.streak = undefined
  } else if (inventories.some(({ snapshots }) => snapshots.some(({ header }) => header.step > (from ?? -1)))) {
    const start = from === null ? "starts from nothing" : `goes back to step ${from}, on disk`
    yield* watch.warn("snapshot", `the nodes that are left hold no whole snapshot, so the job ${start}`)
  }
  if (disk !== undefined) return { found: fromDisk(context, disk), disk, saved: from }

  const foreign = (yield* readCatalog(place)).entries.at(-1)
  if (foreign !== undefined) {
    const message = `${place.directory} holds the job's own checkpoints, such as ${foreign.name}, but no snapshot to resume from`
    yield* warn("foreign", message)
  }
  return { found: [], saved: null }
})
