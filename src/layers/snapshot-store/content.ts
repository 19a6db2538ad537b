import { type FileHandle, open } from "node:fs/promises"
import * as Effect from "effect/Effect"
import type { Descriptor } from "../../services/protocol/snapshot.js"
import { HolderError } from "../../services/SnapshotStore.js"

/** The bytes of one part. */
export interface Content {
  readonly size: number
  /** Where other processes of this machine can read them. */
  readonly file?: { readonly path: string; readonly offset: number }
  /** The rank's buffer, which holds both of its parts. */
  readonly inode?: string
  /** Fills `target` from `offset` on. */
  readonly copyTo: (target: Uint8Array, offset: number) => Effect.Effect<void, HolderError>
  /** The last close of a large memfd takes long, so nobody waits for it. */
  readonly release: () => void
}

/** A call on a file in memory. It is soon over, and must not go on writing to a buffer after an interruption. */
export const inMemory = <A>(call: () => Promise<A>): Effect.Effect<A, HolderError> =>
  Effect.uninterruptible(
    Effect.tryPromise({
      try: call,
      catch: (error) => new HolderError({ message: error instanceof Error ? error.message : String(error) })
    })
  )

/** Opens another process's file. The memory then lasts as long as this process keeps it open, and no longer. */
export const openDescriptor = async ({ fd, inode, pid }: Descriptor, flags: "r" | "r+"): Promise<FileHandle> => {
  const handle = await open(`/proc/${pid}/fd/${fd}`, flags)
  if (`${(await handle.stat({ bigint: true })).ino}` === inode) return handle
  await handle.close()
  throw new Error(`/proc/${pid}/fd/${fd} is not the rank's file: the rank is in another PID namespace`)
}

export const inFile = (source: Descriptor & { readonly offset: number }, size: number) =>
  Effect.map(
    inMemory(() => openDescriptor(source, "r")),
    (handle): Content => ({
      size,
      inode: source.inode,
      file: { path: `/proc/${process.pid}/fd/${handle.fd}`, offset: source.offset },
      copyTo: (target, offset) =>
        inMemory(() => handle.read(target, 0, target.length, source.offset + offset)).pipe(
          Effect.filterOrFail(
            ({ bytesRead }) => bytesRead === target.length,
            () => new HolderError({ message: "a rank's buffer is shorter than it said" })
          )
        ),
      release: () => void handle.close().catch(() => {})
    })
  )

export const inChunks = (chunks: ReadonlyArray<Uint8Array>): Content => ({
  size: chunks.reduce((sum, { length }) => sum + length, 0),
  copyTo: (target, offset) =>
    Effect.sync(() => {
      let start = -offset
      for (const chunk of chunks) {
        if (start < target.length && start + chunk.length > 0)
          target.set(chunk.subarray(Math.max(0, -start), target.length - start), Math.max(0, start))
        start += chunk.length
      }
    }),
  release: () => {}
})
