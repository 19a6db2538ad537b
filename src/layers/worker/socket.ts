import { connect, type Socket } from "node:net"
import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import type * as Scope from "effect/Scope"
import type { WorkerMessage } from "../../services/Protocol.js"
import type { Link } from "../../services/WorkerLink.js"
import { frameParser } from "../platform/frames.js"
import { fromWorker, toWorker } from "./codec.js"
import { makeInbox } from "./inbox.js"

/** Closing waits for what was written to leave, so that a rank's last words arrive before its exit. */
export const openSocket = (path: string): Effect.Effect<Socket, never, Scope.Scope> =>
  Effect.acquireRelease(
    // An error is followed by `close`, which is how callers hear of it.
    Effect.sync(() => connect(path).on("error", () => {})),
    (socket) =>
      Effect.async<void>((resume) => {
        if (socket.closed) resume(Effect.void)
        else socket.once("close", () => resume(Effect.void)).destroySoon()
      })
  )

export interface SocketLink extends Link {
  /** `send`, for Node's callbacks. */
  readonly unsafeSend: (message: WorkerMessage) => void
}

/** A worker process's link for one attempt. */
export const socketLink = (path: string, attempt: number): Effect.Effect<SocketLink, never, Scope.Scope> =>
  Effect.gen(function* () {
    const inbox = yield* makeInbox
    const socket = yield* openSocket(path)
    const parse = frameParser((frame) => {
      const decoded = toWorker.decode(frame)
      // A newer supervisor may know messages that this worker does not.
      if (Either.isRight(decoded) && decoded.right.attempt === attempt) inbox.deliver(decoded.right.message)
      return undefined
    })
    socket.on("data", (chunk) => parse(chunk) === undefined || socket.destroy())
    socket.on("close", inbox.end)
    const unsafeSend = (message: WorkerMessage) => {
      if (socket.writable) socket.write(fromWorker.encode(message, attempt))
    }
    return { inbox, unsafeSend, send: (message) => Effect.sync(() => unsafeSend(message)) }
  })
