import * as Effect from "effect/Effect"
import type { CollectiveError } from "../../errors/collective.js"
import { maxPayloadBytes, type Operation } from "../../services/protocol/collective.js"
import { sizeOf } from "./arrays.js"
import type { OpenRound } from "./openRounds.js"

/* Moves a round's arrays in chunks. Only a few are under way at a time, so the supervisor never holds a whole array. */

const chunkBytes = Number(process.env.CHUNK ?? 1024 * 1024)
const chunksUnderWay = Number(process.env.WINDOW ?? 4)

type Arrays = ReadonlyArray<Uint8Array>

/** A multiple of every element's size. It shrinks with the group, as the supervisor holds one of each member. */
const chunkSize = (operation: Operation, members: number) => {
  const share = (operation._tag === "allGather" ? chunkBytes : maxPayloadBytes / 2) / members
  return 8 * Math.ceil(Math.min(chunkBytes, share) / 8)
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

export interface Transfer {
  readonly operation: Operation
  readonly members: number
  /** What this rank gives. */
  readonly source: Arrays
  /** What it gets: a value's arrays for each payload of the round. */
  readonly targets: ReadonlyArray<Arrays>
}

/** If the Effect is interrupted, running it again goes on from there. */
export const makeTransfer = (
  round: OpenRound,
  { members, operation, source, targets }: Transfer
): Effect.Effect<void, CollectiveError> => {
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
  return Effect.whileLoop({ while: () => received < chunks, body: () => next, step: () => {} })
}
