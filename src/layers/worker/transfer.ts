import * as Effect from "effect/Effect"
import type { CollectiveError } from "../../errors/collective.js"
import { maxChunkBytes, maxPayloadBytes, type Operation } from "../../services/protocol/collective.js"
import { sizeOf } from "./arrays.js"
import type { OpenRound } from "./openRounds.js"

/* Moves a round's arrays in chunks. Only a few are under way at a time, so the supervisor never holds a whole array. */

const chunksUnderWay = 4

type Arrays = ReadonlyArray<Uint8Array>

/** A multiple of every element's size. It shrinks with the group, as the supervisor holds one of each member. */
const chunkSize = (operation: Operation, members: number) => {
  const share = (operation._tag === "allGather" ? maxChunkBytes : maxPayloadBytes / 2) / members
  return 8 * Math.ceil(Math.min(maxChunkBytes, share) / 8)
}

/** Walks over arrays as if they were one. Each call gives the next bytes, in place. */
const cursorOver = (arrays: Arrays) => {
  let index = 0
  let at = 0
  return (length: number): Array<Uint8Array> => {
    const pieces: Array<Uint8Array> = []
    for (let left = length, array = arrays[index]; left > 0 && array !== undefined; array = arrays[index]) {
      const piece = array.subarray(at, at + left)
      pieces.push(piece)
      left -= piece.length
      at += piece.length
      if (at >= array.length) [index, at] = [index + 1, 0]
    }
    return pieces
  }
}

const joined = (pieces: Arrays) => (pieces.length === 1 ? pieces[0] : undefined) ?? Buffer.concat(pieces)

interface Parts {
  readonly operation: Operation
  readonly members: number
  /** What this rank gives. */
  readonly source: Arrays
  /** What it gets: a value's arrays for each payload of the round. */
  readonly targets: ReadonlyArray<Arrays>
}

export interface Transfer {
  /** If it is interrupted, running it again goes on from there. */
  readonly run: Effect.Effect<void, CollectiveError>
  /** How many bytes of each target have been filled. */
  readonly filled: () => number
}

export const makeTransfer = (round: OpenRound, { members, operation, source, targets }: Parts): Transfer => {
  const size = chunkSize(operation, members)
  const chunks = Math.ceil(targets.reduce((most, arrays) => Math.max(most, sizeOf(arrays)), 0) / size)
  const read = cursorOver(source)
  const cursors = targets.map(cursorOver)
  let sent = 0
  let received = 0

  round.onChunk((bytes) => {
    let at = 0
    for (const piece of cursors.flatMap((next) => next(size))) {
      piece.set(bytes.subarray(at, at + piece.length))
      at += piece.length
    }
    received++
  })

  // Each transfer may always have one chunk under way, so that none waits for another.
  const maySend = () => sent < chunks && (sent === received || round.chunksInGroup() < chunksUnderWay)
  const send = Effect.uninterruptible(Effect.suspend(() => round.sendChunk(++sent, joined(read(size)))))
  const next = Effect.flatMap(
    round.until(() => received === chunks || maySend()),
    () => (maySend() ? send : Effect.void)
  )
  const run = Effect.whileLoop({ while: () => received < chunks, body: () => next, step: () => {} })
  return { run, filled: () => received * size }
}
