import type { Socket } from "node:net"
import * as Effect from "effect/Effect"
import * as Option from "effect/Option"
import type * as Scope from "effect/Scope"
import { largeShare } from "../network/descriptors.js"
import type { TorchStoreOptions } from "../network/Network.js"
import { makeWaitingSockets } from "../network/waitingSockets.js"
import { beginsRequest } from "./parser.js"
import { openTorchStore } from "./server.js"

/*
 * On several nodes, PyTorch's store is served on a port where agents meet. An agent begins with JSON, and torch with an
 * opcode. Another node's rank may dial before this node has opened the attempt's store, so it is kept waiting. A rank of
 * the last attempt may too, but it is gone, and what it sent is dropped, before the next attempt can be formed.
 */

/** How many connections may wait for a store, for how long, and how much of each is read meanwhile. */
const waiting = { connections: 4096, millis: 300_000, bytes: 65_536 }
/** An agent speaks at once. A client of torch 2.1 may be silent until its first use. */
const silenceMillis = 10_000

export interface SharedPort {
  /** Succeeds with false if the connection is not for PyTorch's store. Nothing has been read from it then. */
  readonly divert: (socket: Socket) => Effect.Effect<boolean>
  readonly serve: (options: TorchStoreOptions) => Effect.Effect<void, never, Scope.Scope>
}

/** Reads ahead until `isEnough`, or the end, and puts all back. It leaves the socket paused. */
const readAhead = (socket: Socket, isEnough: (bytes: number) => boolean) =>
  Effect.async<number | undefined>((resume) => {
    const chunks: Array<Buffer> = []
    let bytes = 0
    const putBack = () => {
      socket.pause().off("data", onData).off("end", onEnd).off("close", onEnd)
      if (bytes > 0 && !socket.destroyed) socket.unshift(Buffer.concat(chunks))
    }
    const onEnd = () => {
      socket.destroy()
      resume(Effect.succeed(undefined))
    }
    const onData = (chunk: Buffer) => {
      chunks.push(chunk)
      bytes += chunk.length
      if (!isEnough(bytes)) return
      putBack()
      resume(Effect.succeed(chunks[0]?.[0]))
    }
    if (socket.destroyed) return onEnd()
    socket.on("data", onData).on("end", onEnd).on("close", onEnd).resume()
    return Effect.sync(putBack)
  })

/** `onDiverted` hears of each connection that is left to PyTorch's store. */
export const makeSharedPort = Effect.fnUntraced(function* (
  onDiverted: (socket: Socket) => void
): Effect.fn.Return<SharedPort> {
  const opened = yield* Effect.makeLatch()
  // An agent has two such ports.
  const early = makeWaitingSockets(largeShare(2 * waiting.connections) / 2)
  let accept: ((socket: Socket) => void) | undefined

  // Reading on is what shows that the client has gone.
  const awaitStore = (socket: Socket) =>
    Effect.acquireUseRelease(
      Effect.sync(() => early.add(socket)),
      () =>
        Effect.raceFirst(
          readAhead(socket, (bytes) => bytes > waiting.bytes),
          opened.await
        ).pipe(Effect.timeoutOption(waiting.millis)),
      () => Effect.sync(() => early.release(socket))
    )

  const divert = Effect.fnUntraced(function* (socket: Socket) {
    const heard = yield* Effect.timeoutOption(
      readAhead(socket, () => true),
      silenceMillis
    )
    const first = Option.getOrUndefined(heard)
    if (first !== undefined && !beginsRequest(first)) return false
    onDiverted(socket)
    if (first !== undefined && accept === undefined) yield* awaitStore(socket)
    if (accept === undefined || socket.destroyed) socket.destroy()
    else accept(socket)
    return true
  })

  const serve = Effect.fnUntraced(function* (options: TorchStoreOptions) {
    accept = yield* openTorchStore(options)
    yield* Effect.acquireRelease(opened.open, () => {
      accept = undefined
      return opened.close
    })
  })

  return { divert: (socket) => Effect.onInterrupt(divert(socket), () => Effect.sync(() => socket.destroy())), serve }
})
