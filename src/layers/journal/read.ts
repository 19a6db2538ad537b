import { closeSync, openSync, readSync } from "node:fs"
import { join } from "node:path"
import * as Chunk from "effect/Chunk"
import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import * as Option from "effect/Option"
import * as Predicate from "effect/Predicate"
import * as Schema from "effect/Schema"
import * as Stream from "effect/Stream"
import type { RunFolderError } from "../../errors/runFolder.js"
import { JobEvent, type JournalEntry } from "../../services/Journal.js"
import { ifNewer, namesIn, reading } from "./files.js"

/** An entry, and the node whose file holds it. */
export type StoredEntry = JournalEntry & { readonly node: string }

export interface ReadOptions {
  /** Only these events. The other lines are not even parsed. */
  readonly tags?: ReadonlyArray<JobEvent["_tag"]>
  /** Waits for more at the end, for ever, and for nodes that have not started yet. */
  readonly follow?: boolean
}

const blockBytes = 64 * 1024
/** A longer line is skipped, so that a damaged file cannot fill the memory. */
const maxLineBytes = 64 * 1024 * 1024
const newline = 0x0a
/** The last instant that a `Date` can hold. */
const maxTime = 8.64e15

const decodeEvent = Schema.decodeUnknownEither(JobEvent)

const parseJson = (line: string): unknown => {
  try {
    return JSON.parse(line.trim())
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

  constructor(
    private readonly file: string,
    private readonly node: string,
    private readonly wanted: RegExp | undefined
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
    this.offset += bytes.length
    this.atEnd = bytes.length === 0
    const end = bytes.lastIndexOf(newline) + 1
    // A last line without its newline counts if it is whole. If not, the rest may yet come.
    if (end > 0 || (this.atEnd && parseJson(Buffer.concat(this.partial).toString()) !== undefined)) {
      const text = Buffer.concat([...this.partial, bytes.subarray(0, end)]).toString()
      for (const line of text.split("\n")) this.take(line)
      this.partial = []
      this.partialBytes = 0
    }
    this.partialBytes += bytes.length - end
    if (this.partialBytes > maxLineBytes) this.partial = []
    else if (end < bytes.length) this.partial.push(Buffer.from(bytes.subarray(end)))
  }

  /** Torn lines, and events that this release does not know, are skipped. */
  private take(line: string): void {
    if (line === "" || this.wanted?.test(line) === false) return
    const json = parseJson(line)
    const newer = ifNewer(this.file, json)
    if (newer !== undefined) throw newer
    if (!Predicate.hasProperty(json, "at") || typeof json.at !== "number" || Math.abs(json.at) > maxTime) return
    const event = decodeEvent(json)
    if (Either.isRight(event)) this.entries.push(Object.assign(event.right, { at: json.at, node: this.node }))
  }
}

/** Takes the entries that no unread line can come before. Each file's own order is kept, even if its clock jumped. */
const takeInOrder = (cursors: ReadonlyArray<Cursor>): Array<StoredEntry> => {
  const taken: Array<StoredEntry> = []
  const live = cursors.filter((cursor) => cursor.entries.length > 0 || !cursor.atEnd)
  if (live.length === 1) return live[0]?.entries.splice(0) ?? []
  for (;;) {
    let first: Cursor | undefined
    let firstAt = Infinity
    for (const cursor of live) {
      const at = cursor.entries[0]?.at
      if (at === undefined && !cursor.atEnd) return taken
      if (at !== undefined && at < firstAt) {
        first = cursor
        firstAt = at
      }
    }
    const entry = first?.entries.shift()
    if (entry === undefined) return taken
    taken.push(entry)
  }
}

/** Each run of the stream that this gives goes on from where the last one ended. */
export const openJournal = (
  directory: string,
  { tags }: Pick<ReadOptions, "tags"> = {}
): Effect.Effect<Stream.Stream<StoredEntry, RunFolderError>> =>
  Effect.sync(() => {
    const folder = join(directory, "events")
    const wanted = tags && new RegExp(`"(?:${tags.join("|")})"`)
    const cursors = new Map<string, Cursor>()
    const block = Buffer.allocUnsafe(blockBytes)

    const discover = reading(folder, () => {
      for (const name of namesIn(folder)) {
        if (!name.endsWith(".jsonl") || name.startsWith(".")) continue
        const cursor = cursors.get(name) ?? new Cursor(join(folder, name), name.slice(0, -".jsonl".length), wanted)
        cursor.atEnd = false
        cursors.set(name, cursor)
      }
    })
    const step = reading(folder, () => {
      const all = [...cursors.values()]
      if (all.every((cursor) => cursor.atEnd && cursor.entries.length === 0)) return undefined
      for (const cursor of all) if (cursor.entries.length === 0 && !cursor.atEnd) cursor.advance(block)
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

/** Every node's entries in order of time, in memory that does not grow with their number. */
export const readJournal = (directory: string, options: ReadOptions = {}): Stream.Stream<StoredEntry, RunFolderError> =>
  Stream.unwrap(
    Effect.map(openJournal(directory, options), (unread) =>
      // It polls, because a network file system does not tell of another machine's writes.
      options.follow ? Stream.forever(Stream.concat(unread, Stream.execute(Effect.sleep("50 millis")))) : unread
    )
  )
