import type { Socket } from "node:net"
import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import type * as Scope from "effect/Scope"
import type { SupervisorMessage, WorkerMessage } from "../../services/Protocol.js"
import { lastWords, NewestReports } from "../../services/protocol/reports.js"
import type { Inbox, Link } from "../../services/WorkerLink.js"
import { giveBack } from "../platform/buffers.js"
import { frameParser, readingFor, writeFrame } from "../platform/frames.js"
import { connectUnix } from "../platform/sockets.js"
import { fromWorker, toWorker } from "./codec.js"
import { makeInbox } from "./inbox.js"

/** While so much waits for the supervisor, only the newest reports are kept. */
const maxUnsentReportBytes = 256 * 1024

export interface SocketLink extends Link {
  /** `send`, for Node's callbacks. */
  readonly unsafeSend: (message: WorkerMessage) => void
  /** How many bytes the supervisor has yet to take. */
  readonly unsent: () => number
}

/** Messages are handled one at a time, so a chunk has been read by the time that the next message is asked for. */
const givingBackChunks = (inbox: Inbox): Inbox => {
  let last: SupervisorMessage | undefined
  const next = Effect.map(inbox.take, (message) => (last = message))
  const take = Effect.suspend(() => {
    if (last?._tag === "ReleaseChunk") giveBack(last.bytes)
    last = undefined
    return next
  })
  return { ...inbox, take }
}

/** A worker process's link for one attempt. */
export const socketLink = (path: string, attempt: number): Effect.Effect<SocketLink, never, Scope.Scope> =>
  Effect.gen(function* () {
    const inbox = yield* makeInbox
    const parse = frameParser((frame) => {
      const decoded = toWorker.decode(frame)
      // A newer supervisor may know messages that this worker does not.
      if (Either.isRight(decoded) && decoded.right.attempt === attempt) inbox.deliver(decoded.right.message)
      return undefined
    })
    const socket: Socket = yield* connectUnix(
      path,
      readingFor(parse, (chunk) => parse(chunk) === undefined || socket.destroy())
    )
    socket.on("close", inbox.end)
    const write = (message: WorkerMessage) => writeFrame(socket, fromWorker.encode(message, attempt))
    const held = new NewestReports<WorkerMessage>()
    const flush = () => held.takeAll().forEach(write)
    socket.on("drain", flush)
    yield* Effect.addFinalizer(() => Effect.sync(flush))
    const unsafeSend = (message: WorkerMessage) => {
      if (message._tag === "Report" && (held.size > 0 || socket.writableLength > maxUnsentReportBytes)) {
        return held.add(Object.keys(message.metrics), message)
      }
      if (lastWords.has(message._tag)) flush()
      write(message)
    }
    return {
      inbox: givingBackChunks(inbox),
      unsafeSend,
      unsent: () => socket.writableLength,
      send: (message) => Effect.sync(() => unsafeSend(message))
    }
  })
