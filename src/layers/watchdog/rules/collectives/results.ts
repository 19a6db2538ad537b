import type { Release, ReleaseChunk } from "../../../../services/protocol/collective.js"
import { bytesOf, reduce } from "../../../../services/protocol/reduce.js"
import { borrow, giveBack, isBorrowed } from "../../../platform/buffers.js"
import type { Call } from "./calls.js"
import type { Round } from "./groups.js"

/* What every member gets of a complete round. */

export type Result = typeof Release.Type | typeof ReleaseChunk.Type

const textIn = (call: Call | undefined) => (call?._tag === "Join" ? call.payload : undefined) ?? ""

const bytesIn = (call: Call | undefined) =>
  call?._tag === "JoinChunk" ? call.bytes : Buffer.from(textIn(call), "base64")

/** The calls whose values make the result, in rank order. */
const givers = ({ arrivals, group, operation }: Round) => {
  if (operation._tag === "barrier") return []
  return (operation._tag === "broadcast" ? [operation.root] : group.members).map((rank) => arrivals.get(rank))
}

/** Bytes that were not borrowed may be a fiber's own array, so they are neither changed nor passed on. */
const combine = (round: Round): Buffer => {
  const { operation } = round
  const parts = givers(round).map(bytesIn)
  const [first = new Uint8Array()] = parts
  const reduces = operation._tag === "allReduce"
  const length = reduces ? first.length : parts.reduce((sum, part) => sum + part.length, 0)
  const reused = isBorrowed(first) && first.length === length
  const result = reused ? bytesOf(first) : borrow(length)
  if (reduces) reduce(operation.op, operation.type, parts, result)
  else if (!reused) {
    let at = 0
    for (const part of parts) at += bytesOf(part).copy(result, at)
  }
  for (const part of parts.slice(reused ? 1 : 0)) giveBack(part)
  return result
}

/** A result's bytes are shared by all that carry it, until every member says that it has read them. */
const giveBackRead = ({ arrivals, group: { unread } }: Round) => {
  let readByAll = Number.POSITIVE_INFINITY
  for (const call of arrivals.values()) readByAll = Math.min(readByAll, call._tag === "JoinChunk" ? call.read : 0)
  for (const [serial, bytes] of unread) {
    if (serial > readByAll) break
    unread.delete(serial)
    giveBack(bytes)
  }
}

/** `last` is the call that has completed the round. */
export const resultOf = (round: Round, last: Call): Result => {
  const about = { group: last.group, round: last.round }
  if (last._tag === "Join") {
    const reduces = round.operation._tag === "allReduce"
    return {
      _tag: "Release",
      ...about,
      payloads: reduces ? [combine(round).toString("base64")] : givers(round).map(textIn)
    }
  }
  giveBackRead(round)
  const [serial, bytes] = [++round.group.chunks, combine(round)]
  if (isBorrowed(bytes)) round.group.unread.set(serial, bytes)
  return { _tag: "ReleaseChunk", ...about, chunk: last.chunk, serial, bytes }
}
