import { randomBytes } from "node:crypto"
import { dirname } from "node:path"
import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import * as Fiber from "effect/Fiber"
import * as Option from "effect/Option"
import type { CheckpointManagerInitializationError } from "../../errors/checkpoint.js"
import { type Place, readCatalog, verify } from "./catalog.js"
import * as Format from "./format.js"
import { type Keeper, makeKeeper } from "./keeper.js"
import { settleRanking } from "./ranking.js"
import { notFinite, type Retention } from "./retention.js"
import { concurrency, replaceDurably, StorageError, syncTree } from "./storage.js"

export interface WriterOptions extends Retention {
  readonly hashes?: boolean | undefined
  /** What resuming found wrong, by checkpoint. */
  readonly damaged: ReadonlyMap<string, string>
  /** Runs before anything in the folder is changed. */
  readonly claim?: Effect.Effect<void, StorageError | CheckpointManagerInitializationError> | undefined
  /** For a node that has left its job, which may go on saving here. */
  readonly sparesWriters?: boolean | undefined
  /** A checkpoint that retention must leave for now. */
  readonly spared?: (() => string | undefined) | undefined
  /** Runs just before each commit, and never returns if this node no longer speaks for its job. */
  readonly confirm?: Effect.Effect<void> | undefined
  /** Hears of trouble that leaves every commit standing. */
  readonly onTrouble: (message: string) => Effect.Effect<void>
}

interface Committed {
  readonly entry: Format.Entry
  readonly bytes: number
  /** Frees the space of what retention took out. It can be slow, and nobody need wait for it. */
  readonly purge: Effect.Effect<void>
}

/** The right to add checkpoints to a folder. It lasts until another writer is opened there. */
export interface Writer {
  /** Makes an empty folder that no other save has used. */
  readonly stage: Effect.Effect<string, StorageError>
  /** Turns a staged folder into a checkpoint, or fails and leaves the stored ones untouched. */
  readonly commit: (
    staged: string,
    about: Pick<Format.Manifest, "step" | "attempt" | "worldSize" | "snapshot" | "metrics">
  ) => Effect.Effect<Committed, StorageError>
  readonly discard: (staged: string) => Effect.Effect<void>
  /** Deletes what retention has held back. Call it when the last commit's writers have moved on. */
  readonly settle: Effect.Effect<void>
}

/** Not from `Random`: two jobs with one seed must still get different names. */
export const workFolder = ({ directory }: Place): string =>
  `${directory}/${Format.workPrefix}${randomBytes(6).toString("hex")}`

/** An earlier writer commits by renaming out of its work folder, so it can commit nothing once that has moved. */
const evictWriters = Effect.fnUntraced(function* (place: Place, mine: string | undefined) {
  for (const name of yield* place.storage.list(place.directory)) {
    const folder = `${place.directory}/${name}`
    // A job that was killed while it wrote its claim leaves the draft. A live node of this job would write it again.
    if (name.startsWith(Format.claimPrefix) && name.endsWith(".new")) yield* Effect.ignore(place.storage.remove(folder))
    if (!name.startsWith(Format.workPrefix) || folder === mine) continue
    const moved = workFolder(place)
    yield* place.storage.rename(folder, moved).pipe(
      Effect.andThen(Effect.ignore(place.storage.remove(moved))),
      // Its owner may have removed it meanwhile.
      Effect.catchAll((error) => Effect.whenEffect(Effect.fail(error), place.storage.exists(folder)))
    )
  }
})

/** Gives each entry with its damage, and those that retention counts. */
const survey = Effect.fnUntraced(function* (place: Place, listed: ReadonlyArray<Format.Entry>, options: WriterOptions) {
  const kept: Array<Format.Entry> = []
  const entries = yield* Effect.forEach(listed, (entry) => {
    const damaged = options.damaged.get(entry.name) ?? entry.damaged
    if (damaged !== undefined || options.keep === undefined) return Effect.succeed({ ...entry, damaged })
    return Effect.map(verify(place, entry.name, "sizes"), (checked) => {
      if (Either.isLeft(checked)) return checked.left.passing ? entry : { ...entry, damaged: checked.left.message }
      kept.push({ ...entry, empty: Format.emptiness(checked.right) })
      return entry
    })
  })
  return { entries, kept }
})

/** An index that is right, and no more than twice as long as it need be, stays as it is. */
const mendIndex = Effect.fnUntraced(function* ({ directory, storage }: Place, entries: ReadonlyArray<Format.Entry>) {
  const text = Format.printIndex(entries)
  const old = Option.getOrUndefined(yield* storage.read(`${directory}/${Format.indexFile}`))
  const listed = old?.at(-1) === 0x0a && old.length <= 2 * text.length ? Format.parseIndex(old) : undefined
  if (listed?._tag === "Right" && Format.printIndex([...listed.right.values()]) === text) return
  yield* replaceDurably(storage, directory, Format.indexFile, text)
})

/** An interruption waits for it, but not for a file system that has stalled. A crash may cut it short too. */
const toItsEnd = <A, E>(effect: Effect.Effect<A, E>) =>
  Effect.acquireUseRelease(Effect.forkDaemon(Effect.interruptible(effect)), Fiber.join, (fiber) =>
    fiber.unsafePoll() !== null
      ? Effect.void
      : Effect.zipRight(
          Effect.timeoutOption(Effect.interruptible(Fiber.await(fiber)), "1 second"),
          Fiber.interrupt(fiber)
        )
  )

/** Only this reads the whole index. A commit adds a line to it. */
export const openWriter = Effect.fn("Checkpoints.openWriter")(function* (
  place: Place,
  work: string,
  options: WriterOptions
): Effect.fn.Return<Writer, StorageError | CheckpointManagerInitializationError> {
  const { directory, storage } = place
  // Nothing in a folder that cannot be read is touched.
  yield* readCatalog(place)
  yield* options.claim ?? Effect.void
  if (!options.sparesWriters) yield* evictWriters(place, work)
  const owner = `${work}/owner`
  yield* storage.makeFolder(work)
  yield* storage.write(owner, "")
  yield* storage.sync(dirname(directory))

  const catalog = yield* readCatalog(place)
  const { entries, kept } = yield* survey(place, catalog.entries, options)
  const retention = yield* settleRanking(place, options, kept, options.onTrouble)
  yield* mendIndex(place, entries)

  const keeper = makeKeeper(place, retention, kept)
  const names = [...entries.map((entry) => entry.name), ...catalog.setAside]
  let serial = names.reduce((highest, name) => Math.max(highest, Format.serialOf(name)), 0)
  let stages = 0
  let indexTorn = false
  const oneAtATime = yield* Effect.makeSemaphore(1)

  // A writer's own `mkdir -p` can bring the work folder back, but not this file.
  const stillOwner = Effect.unlessEffect(
    new StorageError({ message: `${directory} has been moved or deleted, or a later attempt has taken it over` }),
    storage.exists(owner)
  )

  const seal: (...args: Parameters<Writer["commit"]>) => Effect.Effect<number, StorageError> = Effect.fnUntraced(
    function* (staged, about) {
      const file = `${staged}/${Format.manifestFile}`
      // One that came with a copy of an earlier checkpoint may be a link to that checkpoint's own.
      yield* storage.remove(file)
      const files = yield* Effect.forEach(
        (yield* syncTree(storage, staged)).filter((item) => item.kind !== "folder"),
        ({ kind, path, size }) =>
          options.hashes && kind === "file"
            ? Effect.map(storage.sha256(`${staged}/${path}`), (sha256) => ({ path, size, sha256 }))
            : Effect.succeed({ path, size }),
        { concurrency }
      )
      yield* storage.write(file, Format.printLine(Format.Manifest, { version: Format.formatVersion, ...about, files }))
      yield* storage.sync(file)
      yield* storage.sync(staged)
      return files.reduce((sum, { size }) => sum + size, 0)
    }
  )

  /** A failed write may leave half a line, which is harmless only while it is the last. The next writer mends it. */
  const log = (lines: string) =>
    Effect.suspend(() => {
      if (indexTorn) return Effect.void
      const index = `${directory}/${Format.indexFile}`
      // Appending to an index that was deleted under the job would make one without a version.
      return Effect.andThen(storage.sync(index), storage.append(index, lines)).pipe(
        Effect.andThen(storage.sync(index)),
        Effect.catchAll((error) => {
          indexTorn = true
          return options.onTrouble(`${index} was not updated, and the next attempt will mend it: ${error.message}`)
        })
      )
    })

  const quietly = (path: string, removal: Effect.Effect<unknown, StorageError>) =>
    Effect.catchAll(removal, (error) => options.onTrouble(`${path} was not deleted: ${error.message}`))
  const discard = (path: string) => Effect.asVoid(quietly(path, storage.remove(path)))

  const said = new Set<string>()
  const warnOnce = (kind: string, message: string) =>
    said.has(kind) ? Effect.void : Effect.suspend(() => options.onTrouble(said.add(kind) && message))

  const warnOfDoubts = Effect.fnUntraced(function* (entry: Format.Entry) {
    const { score } = retention
    const saved = (doubt: string) => `${entry.name} was saved, but ${doubt}. Such a checkpoint displaces no good one.`
    const hint = "Write and close the files inside the save, in the folder that it gives."
    if (entry.empty) yield* warnOnce("empty", `${saved("it is empty")} ${hint}`)
    const [name] = notFinite(entry).filter((name) => !said.has(`metric ${name}`))
    if (name !== undefined) {
      for (const other of notFinite(entry)) said.add(`metric ${other}`)
      yield* options.onTrouble(saved(`its metric "${name}" is ${entry.metrics[name]}`))
    }
    if (score === undefined || Object.hasOwn(entry.metrics, score)) return
    const given = Object.keys(entry.metrics).join(", ") || "none"
    yield* warnOnce("score", `${entry.name} has no metric "${score}" (it has ${given}), so it ranks last`)
  })

  /** Takes the surplus out of the folder, and gives what frees its space. */
  const carryOut = Effect.fnUntraced(function* (choice: Keeper["settle"], added: string) {
    const { damaged, surplus } = yield* choice(options.spared?.())
    const lines = [added, ...damaged.map(Format.printAdd), ...surplus.map(Format.printDrop)].join("")
    if (lines !== "") yield* log(lines)
    for (const { damaged: how, name } of damaged) {
      yield* options.onTrouble(
        `${name} has changed since its commit (${how}), so older checkpoints are kept in its place. Close all files inside the save.`
      )
    }
    // Moved first, so that a crash leaves no half-deleted folder under a checkpoint's name.
    for (const name of surplus) yield* quietly(name, storage.rename(`${directory}/${name}`, `${work}/${name}`))
    return { purge: Effect.forEach(surplus, (name) => discard(`${work}/${name}`), { discard: true }) }
  })

  const publish = Effect.fnUntraced(function* (...[staged, about, bytes]: [...Parameters<Writer["commit"]>, number]) {
    const { metrics, snapshot, step } = about
    const entry = { name: Format.nameOf(++serial, step), metrics, empty: bytes === 0 || undefined, snapshot }
    yield* storage.rename(staged, `${directory}/${entry.name}`)
    yield* storage.sync(directory)
    yield* warnOfDoubts(entry)
    return { entry, bytes, ...(yield* carryOut((spared) => keeper.add(entry, spared), Format.printAdd(entry))) }
  })

  const settle = Effect.flatMap(oneAtATime.withPermits(1)(carryOut(keeper.settle, "")), ({ purge }) => purge)

  return {
    stage: Effect.suspend(() => {
      const folder = `${work}/save-${++stages}`
      return Effect.as(Effect.all([stillOwner, settle, storage.makeFolder(folder)]), folder)
    }),
    commit: Effect.fn("Checkpoints.commit")(function* (staged, about) {
      const bytes = yield* Effect.tapError(seal(staged, about), () => stillOwner)
      yield* options.confirm ?? Effect.void
      yield* stillOwner
      return yield* oneAtATime.withPermits(1)(toItsEnd(publish(staged, about, bytes)))
    }),
    discard,
    settle: Effect.ignore(Effect.zipRight(stillOwner, settle))
  }
})
