import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import type * as Scope from "effect/Scope"
import type { WorkerMessage } from "../../services/Protocol.js"
import type { Link } from "../../services/WorkerLink.js"
import { readFrames, writeFrame } from "../platform/frames.js"
import { connectUnix } from "../platform/sockets.js"
import { fromWorker, toWorker } from "./codec.js"
import { makeInbox } from "./inbox.js"

export interface SocketLink extends Link {
  /** `send`, for Node's callbacks. */
  readonly unsafeSend: (message: WorkerMessage) => void
  /** How many bytes the supervisor has yet to take. */
  readonly unsent: () => number
}

/** A worker process's link for one attempt. */
export const socketLink = (path: string, attempt: number): Effect.Effect<SocketLink, never, Scope.Scope> =>
  Effect.gen(function* () {
    const inbox = yield* makeInbox
    const socket = yield* connectUnix(path)
    readFrames(socket, (frame) => {
      const decoded = toWorker.decode(frame)
      // A newer supervisor may know messages that this worker does not.
      if (Either.isRight(decoded) && decoded.right.attempt === attempt) inbox.deliver(decoded.right.message)
      return undefined
    })
    socket.on("close", inbox.end)
    const unsafeSend = (message: WorkerMessage) => writeFrame(socket, fromWorker.encode(message, attempt))
    return {
      inbox,
      unsafeSend,
      unsent: () => socket.writableLength,
      send: (message) => Effect.sync(() => unsafeSend(message))
    }
  })
