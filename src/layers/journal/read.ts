import { closeSync, openSync, readSync } from "node:fs"
import { open, readdir } from "node:fs/promises"
import { join } from "node:path"
import * as Chunk from "effect/Chunk"
import * as Effect from "effect/Effect"
import * as Option from "effect/Option"
import * as Predicate from "effect/Predicate"
import * as Stream from "effect/Stream"
import type { RunFolderError } from "../../errors/runFolder.js"
import type { JobEvent, JournalEntry } from "../../services/Journal.js"
import { namesIn } from "../platform/files.js"
import type { FolderQueue } from "../platform/folderQueue.js"
import { decodeEvent } from "./decode.js"
import { ifNewer, insisting } from "./runFolder.js"

/** An entry, and the node whose file holds it. */
export type StoredEntry = JournalEntry & { readonly node: string }

export interface ReadOptions {
  /** Only these events. The other lines are not even parsed. */
  readonly tags?: ReadonlyArray<JobEvent["_tag"]>
  /** Hears of each line that was skipped as damaged. One that a killed supervisor left unfinished does not count. */
  readonly onDamage?: (node: string, line: number) => void
  /** For a job that is running. Without it, the reads hold the event loop. */
  readonly queue?: FolderQueue
}

const blockBytes = 64 * 1024
/** A longer line is skipped, so that a damaged file cannot fill the memory. */
const maxLineBytes = 64 * 1024 * 1024
const newline = 0x0a
/** The last instant that a `Date` can hold. */
const maxTime = 8.64e15

const utf8 = new TextDecoder()

const parseJson = (line: string): unknown => {
  try {
    return JSON.parse(line)
  } catch {
    return undefined
  }
}

/** A place in one node's file. It holds no descriptor, since a job can have more nodes than a process has of those. */
class Cursor {
  entries: Array<StoredEntry> = []
  atEnd = false
  private offset = 0
  private partial: Array<Buffer> = []
  private partialBytes = 0
  private line = 1
  /**
   * The number of a line that could not be read. If a new job follows, with its start or its metrics address, a killed
   * supervisor left the line unfinished, and that is no damage.
   */
  private suspect: number | undefined

  constructor(
    private readonly file: string,
    private readonly node: string,
    private readonly wanted: RegExp | undefined,
    private readonly onDamage: ReadOptions["onDamage"]
  ) {}

  /** Reads one more block. */
  advance(block: Buffer): void {
    const fd = openSync(this.file, "r")
    let bytes: Buffer
    try {
      bytes = block.subarray(0, readSync(fd, block, 0, block.length, this.offset))
    } finally {
      closeSync(fd)
    }
    this.accept(bytes)
  }

  async advanceLater(block: Buffer): Promise<void> {
    const handle = await open(this.file, "r")
    const { bytesRead } = await handle.read(block, 0, block.length, this.offset).finally(() => handle.close())
    this.accept(block.subarray(0, bytesRead))
  }

  private accept(bytes: Buffer): void {
    this.offset += bytes.length
    this.atEnd = bytes.length === 0
    const end = bytes.lastIndexOf(newline) + 1
    // A last line without its newline counts if it is whole. If not, the rest may yet come.
    if (end > 0 || (this.atEnd && parseJson(utf8.decode(Buffer.concat(this.partial))) !== undefined)) {
      const text = utf8.decode(Buffer.concat([...this.partial, bytes.subarray(0, end)]))
      text.split("\n").forEach((line, index) => {
        if (index > 0) this.line++
        this.take(line)
      })
      this.partial = []
      this.partialBytes = 0
    }
    this.partialBytes += bytes.length - end
    if (this.partialBytes > maxLineBytes) this.partial = []
    else if (end < bytes.length) this.partial.push(Buffer.from(bytes.subarray(end)))
    if (this.atEnd) this.confirmDamage()
  }

  private take(line: string): void {
    if (line.trim() === "" || this.wanted?.test(line) === false) return
    const json = parseJson(line)
    const newer = ifNewer(this.file, json)
    if (newer !== undefined) throw newer
    const at = Predicate.isRecord(json) ? json.at : undefined
    const timed = Predicate.isRecord(json) && Predicate.isNumber(at) && Math.abs(at) <= maxTime
    if (timed && (json._tag === "JobStarted" || json.topic === "metrics")) this.suspect = undefined
    this.confirmDamage()
    const event = timed ? decodeEvent(json) : "damaged"
    if (!timed || event === "damaged") this.suspect = this.line
    else if (event !== "unknown") this.entries.push(Object.assign(event, { at, node: this.node }))
  }

  private confirmDamage(): void {
    if (this.suspect !== undefined) this.onDamage?.(this.node, this.suspect)
    this.suspect = undefined
  }
}

/** Takes the entries that no unread line can come before. Each file's own order is kept, even if its clock jumped. */
const takeInOrder = (cursors: ReadonlyArray<Cursor>): Array<StoredEntry> => {
  const taken: Array<StoredEntry> = []
  const live = cursors.filter((cursor) => cursor.entries.length > 0 || !cursor.atEnd)
  if (live.length === 1) return live[0]?.entries.splice(0) ?? []
  for (;;) {
    let first: Cursor | undefined
    let [firstAt, secondAt] = [Infinity, Infinity]
    for (const cursor of live) {
      const at = cursor.entries[0]?.at ?? Infinity
      if (at === Infinity && !cursor.atEnd) return taken
      secondAt = Math.min(secondAt, Math.max(at, firstAt))
      if (at < firstAt) [first, firstAt] = [cursor, at]
    }
    if (first === undefined) return taken
    // One node writes nearly everything, so the others need not be looked at for each of its entries.
    const later = first.entries.findIndex(({ at }, index) => index > 0 && at >= secondAt)
    taken.push(...first.entries.splice(0, later === -1 ? Infinity : later))
  }
}

/**
 * Every node's entries in order of time, in memory that does not grow with their number. Each run of the stream goes
 * on from where the last one ended.
 */
export const openJournal = (
  directory: string,
  { onDamage, queue, tags }: ReadOptions = {}
): Effect.Effect<Stream.Stream<StoredEntry, RunFolderError>> =>
  Effect.sync(() => {
    const folder = join(directory, "events")
    const wanted = tags && new RegExp(`"(?:${tags.join("|")})"`)
    const cursors = new Map<string, Cursor>()
    const block = Buffer.allocUnsafe(blockBytes)

    const read = <A>(now: () => A, later: () => Promise<A>) =>
      insisting(folder, queue ? Effect.tryPromise(() => queue.run(folder, later)) : Effect.try(now))

    const listing = read(
      () => namesIn(folder),
      async () => (await readdir(folder)).sort()
    )
    const discover = Effect.map(listing, (names) => {
      for (const name of names) {
        if (!name.endsWith(".jsonl") || name.startsWith(".")) continue
        const cursor =
          cursors.get(name) ?? new Cursor(join(folder, name), name.slice(0, -".jsonl".length), wanted, onDamage)
        cursor.atEnd = false
        cursors.set(name, cursor)
      }
    })
    const step = Effect.gen(function* () {
      const all = [...cursors.values()]
      if (all.every((cursor) => cursor.atEnd && cursor.entries.length === 0)) return undefined
      for (const cursor of all.filter(({ atEnd, entries }) => entries.length === 0 && !atEnd)) {
        yield* read(
          () => cursor.advance(block),
          () => cursor.advanceLater(block)
        )
      }
      const entries = takeInOrder(all)
      return tags === undefined ? entries : entries.filter((entry) => tags.includes(entry._tag))
    })
    const rest = Stream.repeatEffectChunkOption(
      step.pipe(
        Effect.mapError(Option.some),
        Effect.flatMap((entries) =>
          entries ? Effect.succeed(Chunk.unsafeFromArray(entries)) : Effect.fail(Option.none())
        )
      )
    )
    return Stream.unwrap(Effect.as(discover, rest))
  })
