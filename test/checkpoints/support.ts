import { join } from "node:path"
import { Effect } from "effect"
import type { Place } from "../../src/layers/checkpoint-store/catalog.js"
import { diskStorage } from "../../src/layers/checkpoint-store/diskStorage.js"
import { makeMemoryStorage } from "../../src/layers/checkpoint-store/memoryStorage.js"
import { resume } from "../../src/layers/checkpoint-store/resume.js"
import type { Storage, StorageError } from "../../src/layers/checkpoint-store/storage.js"
import { openWriter, type Writer, type WriterOptions, workFolder } from "../../src/layers/checkpoint-store/writer.js"
import { workspace } from "../support/job.js"

export const inMemory = (): Place => ({ storage: makeMemoryStorage(), directory: "/run/checkpoints" })
export const onDisk = (): Place => ({ storage: diskStorage, directory: join(workspace(), "checkpoints") })

export const open = (place: Place, options: Partial<WriterOptions> = {}) =>
  openWriter(place, workFolder(place), { damaged: new Map(), onTrouble: () => Effect.void, ...options })

export const save = Effect.fnUntraced(function* (place: Place, writer: Writer, step: number, metrics = {}) {
  const staged = yield* writer.stage
  yield* place.storage.write(`${staged}/weights`, `weights of step ${step}`)
  yield* (yield* writer.commit(staged, { step, attempt: 0, metrics })).purge
  yield* writer.settle
})

export const filled = Effect.fnUntraced(function* (place: Place, count: number, options: Partial<WriterOptions> = {}) {
  const writer = yield* open(place, options)
  for (let step = 1; step <= count; step++) yield* save(place, writer, step)
  return writer
})

export const latest = (place: Place, skipped: Array<string> = []) =>
  resume(place, {
    onSkip: (name, damage) => Effect.sync(() => void skipped.push(`${name}: ${damage.message}`)),
    onSetAside: () => Effect.void
  }).pipe(Effect.map((resumed) => resumed?.entry.name))

export const steps = ({ directory, storage }: Place) =>
  Effect.map(storage.list(directory), (names) =>
    names
      .flatMap((name) => name.match(/^\d+-step-(\d+)$/)?.[1] ?? [])
      .map(Number)
      .sort((a, b) => a - b)
  )

/** Runs `before` ahead of each operation. */
export const intercept = (
  storage: Storage,
  before: (name: string, args: Array<string>) => Effect.Effect<unknown, StorageError>
) =>
  Object.fromEntries(
    Object.entries(storage).map(([name, run]) => [
      name,
      (...args: Array<string>) =>
        Effect.andThen(
          Effect.suspend(() => before(name, args)),
          () => run(...args)
        )
    ])
  ) as unknown as Storage
