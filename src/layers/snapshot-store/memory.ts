import * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"
import { maxChunkBytes } from "../../services/protocol/collective.js"
import type { Part, ReadablePart } from "../../services/protocol/snapshot.js"
import type { Contact } from "../../services/Rendezvous.js"
import { type Header, type HolderCalls, HolderError, idOf } from "../../services/SnapshotStore.js"
import type { Storage } from "../checkpoint-store/storage.js"
import { memoryHeadroom } from "../platform/cgroup.js"
import { type Content, inChunks, inFile, inMemory, openDescriptor } from "./content.js"

/** One call of `write` moves this much, in pieces. */
const written = { call: 64 * 1024 * 1024, piece: 8 * 1024 * 1024 }

interface Snapshot {
  header?: Header
  readonly parts: Map<string, Content>
  /** The chunks of parts that are still coming. */
  readonly drafts: Map<string, Array<Uint8Array>>
}

export type Memory = Omit<HolderCalls, "enter" | "state">

/** This node's snapshots. They are let go when the scope closes. */
export const makeMemory = Effect.fnUntraced(function* (
  storage: Storage,
  reach: (contact: Contact) => Pick<HolderCalls, "read">,
  latestAttempt: () => number
): Effect.fn.Return<Memory, never, Scope.Scope> {
  const snapshots = new Map<string, Snapshot>()
  let saved: number | null = null

  /** By inode: the ranks' buffers that hold no snapshot, each with the attempt that uses it. */
  const spares = new Map<string, { readonly content: Content; readonly size: number; attempt: number }>()

  const dropAllBut = (ids: ReadonlyArray<string>) => {
    for (const [id, { header, parts }] of snapshots) {
      if (ids.includes(id)) continue
      snapshots.delete(id)
      for (const content of parts.values()) {
        const { file, inode } = content
        if (header === undefined || inode === undefined) continue
        const size = Math.max(spares.get(inode)?.size ?? 0, (file?.offset ?? 0) + content.size)
        forgetSpare(inode)
        spares.set(inode, { content, size, attempt: header.attempt })
      }
    }
  }
  const forgetSpare = (inode: string) => {
    spares.get(inode)?.content.release()
    spares.delete(inode)
  }
  const earlierSpares = () => [...spares].filter(([, { attempt }]) => attempt < latestAttempt())
  yield* Effect.addFinalizer(() =>
    Effect.sync(() => {
      dropAllBut([])
      for (const inode of [...spares.keys()]) forgetSpare(inode)
    })
  )

  const begin = (id: string) => {
    const snapshot: Snapshot = snapshots.get(id) ?? { parts: new Map(), drafts: new Map() }
    snapshots.set(id, snapshot)
    return snapshot
  }

  const find = (id: string, name: string) =>
    Effect.suspend(() => {
      const content = snapshots.get(id)?.parts.get(name)
      return content ? Effect.succeed(content) : new HolderError({ message: `${name} is no longer in memory` })
    })

  /** A rank may overwrite a snapshot as soon as it is dropped, so it must still be here after the read. */
  const readInto = (buffer: Uint8Array, id: string, name: string, offset: number) =>
    Effect.flatMap(find(id, name), ({ copyTo, size }) => {
      const bytes = buffer.subarray(0, size - offset)
      return Effect.as(Effect.zipRight(copyTo(bytes, offset), find(id, name)), bytes)
    })

  const bufferFor = (size: number, most: number) => Buffer.allocUnsafe(Math.max(0, Math.min(size, most)))

  /** Each part counts as soon as it is whole. */
  const install = <P extends Part>(
    header: Header,
    parts: ReadonlyArray<P>,
    get: (part: P, snapshot: Snapshot) => Effect.Effect<Content, HolderError>
  ) =>
    Effect.gen(function* () {
      const snapshot = Object.assign(begin(idOf(header)), { header })
      for (const part of parts.filter(({ name }) => !snapshot.parts.has(name))) {
        const content = yield* get(part, snapshot)
        if (content.size !== part.size || snapshots.get(idOf(header)) !== snapshot) {
          content.release()
          return yield* new HolderError({ message: `${part.name} did not arrive whole` })
        }
        snapshot.parts.set(part.name, content)
        if (content.inode !== undefined) forgetSpare(content.inode)
      }
      return {}
    })

  const fetch = Effect.fnUntraced(function* (from: Contact, id: string, { name, size }: Part) {
    const offsets = Array.from({ length: Math.ceil(size / maxChunkBytes) }, (_, n) => n * maxChunkBytes)
    const chunks = yield* Effect.forEach(offsets, (offset) => reach(from).read({ id, name, offset }), {
      concurrency: 4
    })
    return inChunks(chunks.map(({ bytes }) => bytes))
  })

  return {
    list: () =>
      Effect.sync(() => ({
        saved,
        snapshots: [...snapshots.values()].flatMap(({ header, parts }) =>
          header ? [{ header, parts: [...parts].map(([name, { size }]) => ({ name, size })) }] : []
        )
      })),
    headroom: () =>
      Effect.sync(() => ({ bytes: earlierSpares().reduce((sum, [, { size }]) => sum + size, memoryHeadroom()) })),
    append: ({ bytes, id, name }) =>
      Effect.sync(() => {
        const { drafts } = begin(id)
        drafts.get(name)?.push(bytes) ?? drafts.set(name, [bytes])
        return {}
      }),
    hold: ({ header, parts }) =>
      Effect.uninterruptible(
        install(header, parts, ({ name, size, source }, { drafts }) =>
          source ? inFile(source, size) : Effect.succeed(inChunks(drafts.get(name) ?? []))
        )
      ),
    copy: ({ from, header, parts }) => install(header, parts, (part) => fetch(from, idOf(header), part)),
    keep: (request) =>
      Effect.suspend(() => {
        if (request.attempt < latestAttempt()) return new HolderError({ message: "a later attempt has begun" })
        saved = request.saved
        dropAllBut(request.ids)
        const unwanted = request.recycling ? [] : request.ids.length === 0 ? [...spares] : earlierSpares()
        for (const [inode] of unwanted) forgetSpare(inode)
        return Effect.succeed({})
      }),
    recycle: ({ count }) =>
      Effect.sync(() => {
        const given = earlierSpares().slice(0, count)
        for (const [, spare] of given) spare.attempt = latestAttempt()
        return { paths: given.flatMap(([, { content }]) => content.file?.path ?? []) }
      }),
    read: Effect.fnUntraced(function* ({ id, name, offset }) {
      const { size } = yield* find(id, name)
      return { bytes: yield* readInto(bufferFor(size - offset, maxChunkBytes), id, name, offset) }
    }),
    lend: Effect.fnUntraced(function* ({ id, names, scratch }) {
      const handle = yield* Effect.acquireRelease(
        inMemory(() => openDescriptor(scratch, "r+")),
        (opened) => Effect.ignore(inMemory(() => opened.close()))
      )
      const parts: Array<ReadablePart> = []
      let end = 0
      for (const name of names) {
        const { file, size } = yield* find(id, name)
        parts.push({ name, size, file: file ?? { path: `/proc/${scratch.pid}/fd/${scratch.fd}`, offset: end } })
        if (file !== undefined) continue
        const buffer = bufferFor(size, written.piece)
        for (let offset = 0; offset < size; offset += buffer.length) {
          const bytes = yield* readInto(buffer, id, name, offset)
          yield* inMemory(() => handle.appendFile(bytes))
        }
        end += size
      }
      return { parts }
    }, Effect.scoped),
    write: Effect.fnUntraced(
      function* ({ file, id, name, offset: start }) {
        const { size } = yield* find(id, name)
        const buffer = bufferFor(size - start, written.piece)
        const end = Math.min(size, start + written.call)
        if (start === 0) yield* storage.write(file, "")
        for (let offset = start; offset < end; offset += buffer.length)
          yield* storage.append(file, yield* readInto(buffer, id, name, offset))
        if (end === size) yield* storage.sync(file)
        return { offset: end }
      },
      Effect.mapError(({ message }) => new HolderError({ message }))
    )
  }
})
