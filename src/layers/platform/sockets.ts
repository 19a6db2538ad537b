import { connect, type OnReadOpts, Socket } from "node:net"
import * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"

/** Node follows an error with `close`, which is where the socket's users hear of it. Unheard, an error would throw. */
export const ignoreErrors = (socket: Socket): Socket => socket.on("error", () => {})

export const untilClosed = (socket: Socket): Effect.Effect<void> =>
  Effect.async<void>((resume) => {
    if (socket.closed) resume(Effect.void)
    else socket.once("close", () => resume(Effect.void))
  })

/** Closing the scope waits until all that was written has been sent, so that it arrives before this process exits. */
export const connectUnix = (path: string, onread?: OnReadOpts): Effect.Effect<Socket, never, Scope.Scope> =>
  Effect.acquireRelease(
    Effect.sync(() => ignoreErrors(connect(onread === undefined ? { path } : { path, onread }))),
    (socket) => {
      socket.destroySoon()
      return untilClosed(socket)
    }
  )

export const connectTcp = ({
  host,
  port
}: {
  readonly host: string
  readonly port: number
}): Effect.Effect<Socket, Error> =>
  Effect.async<Socket, Error>((resume) => {
    const socket = ignoreErrors(connect({ host, port, autoSelectFamily: true }))
    socket.once("connect", () => resume(Effect.succeed(socket)))
    socket.once("error", (error) => resume(Effect.fail(error)))
    return Effect.sync(() => socket.destroy())
  })

/** Waits for the event loop's next turn, in which Node reads its sockets. */
export const nextTurn: Effect.Effect<void> = Effect.async<void>(
  (resume) => void setImmediate(() => resume(Effect.void))
)

/**
 * Node destroys a socket when a write fails, and drops what the peer sent before it died. It has no option against
 * that, so this hides write errors from the stream. The socket still closes once it has been read to its end.
 */
export const keepReadingAfterFailedWrites = (socket: Socket): void => {
  const { _write, _writev } = socket
  socket._write = (chunk, encoding, done) => _write.call(socket, chunk, encoding, () => done())
  if (_writev) socket._writev = (chunks, done) => _writev.call(socket, chunks, () => done())
}

/**
 * Gives a socket that was accepted, and is still paused, the option `onread`. Node offers that only for a new socket, so
 * the connection moves to one, in the way that a server makes its own.
 */
export const withOnRead = (accepted: Socket, onread: OnReadOpts): Socket => {
  const options = {
    handle: Reflect.get(accepted, "_handle"),
    onread,
    pauseOnCreate: true,
    readable: true,
    writable: true
  }
  Reflect.set(accepted, "_handle", null)
  accepted.destroy()
  return new Socket(options)
}

export interface Backpressure {
  /** Stops reading the socket until the queue has room. */
  readonly pause: (socket: Socket) => void
  /** Reads the socket again at once, if it was paused here. */
  readonly resume: (socket: Socket) => void
  readonly resumeAll: () => void
}

/**
 * Holds back sockets that feed a full queue. It polls, and only while a socket is paused: a `Mailbox` tells a
 * callback nothing when it is read, and a fiber in between would delay every message. The timer is Node's own, since
 * real sockets must not wait for a `TestClock`.
 */
export const makeBackpressure = (isFull: () => boolean): Backpressure => {
  const paused = new Set<Socket>()
  let poll: NodeJS.Timeout | undefined
  const resumeAll = () => {
    clearInterval(poll)
    poll = undefined
    for (const socket of paused) socket.resume()
    paused.clear()
  }
  return {
    pause: (socket) => {
      paused.add(socket.pause())
      poll ??= setInterval(() => isFull() || resumeAll(), 2)
    },
    resume: (socket) => void (paused.delete(socket) && socket.resume()),
    resumeAll
  }
}
