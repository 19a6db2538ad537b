import { createServer, type Socket } from "node:net"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as FiberSet from "effect/FiberSet"
import * as Mailbox from "effect/Mailbox"
import { maxFrameBytes } from "../../services/Protocol.js"
import { frameParser, toWritten, writeFrame } from "../platform/frames.js"
import { listen } from "../platform/listen.js"
import { connectTcp, ignoreErrors, untilClosed } from "../platform/sockets.js"
import { routeOf } from "./network/address.js"
import { freePort } from "./network/freePort.js"
import { proveAsCaller, proveAsListener } from "./network/handshake.js"
import { drain, type Endpoint, type Link, LinkError, type Network } from "./network/Network.js"
import { makeSharedPort } from "./torch-store/sharedPort.js"

/** What a peer may send, and how long it may take, before it has proved the secret. */
const handshakeBytes = 4096
const handshakeMillis = 10_000
const connectMillis = 5000
/** How long a closed link may take to deliver what was sent on it. */
const flushMillis = 5000
/** A worker's largest frame, and room for what a relay puts around it. */
const frameBytes = maxFrameBytes + 1024 * 1024

const wrap = Effect.fnUntraced(function* (socket: Socket) {
  const incoming = yield* Mailbox.make<unknown>()
  const parse = frameParser((frame) => void incoming.unsafeOffer(frame), frameBytes)
  let allowance = handshakeBytes
  socket.setNoDelay(true)
  socket.on("data", (chunk: Buffer) => {
    allowance -= chunk.length
    if (allowance < 0 || parse(chunk) !== undefined) socket.destroy()
  })
  for (const event of ["end", "close"]) socket.on(event, () => incoming.unsafeDone(Exit.void))
  if (socket.destroyed) incoming.unsafeDone(Exit.void)
  const link: Link = {
    route: routeOf(socket),
    incoming,
    send: (frame) => writeFrame(socket, toWritten(frame)),
    close: () => {
      incoming.unsafeDone(Exit.void)
      if (socket.writable) socket.end().setTimeout(flushMillis, () => socket.destroy())
      socket.unref()
    }
  }
  const admit = () => {
    allowance = Number.POSITIVE_INFINITY
  }
  return { link, admit }
})

const toLinkError = (error: NodeJS.ErrnoException) => {
  if (error.code === "ECONNREFUSED") return new LinkError({ kind: "refused", reason: "nothing listens there" })
  if (error.code === "EADDRINUSE") return new LinkError({ kind: "refused", reason: "the port is in use" })
  const reason = error.syscall === "getaddrinfo" ? "its name does not resolve" : error.message || `${error.code}`
  return new LinkError({ kind: "unreachable", reason })
}

const noAnswer = (duration: number) => ({
  duration,
  onTimeout: () => new LinkError({ kind: "unreachable", reason: "it does not answer" })
})

const open = (endpoint: Endpoint) =>
  connectTcp(endpoint).pipe(Effect.mapError(toLinkError), Effect.timeoutFail(noAnswer(connectMillis)))

const dial: Network["dial"] = Effect.fnUntraced(function* (endpoint, secret) {
  const { admit, link } = yield* Effect.flatMap(open(endpoint), wrap)
  yield* proveAsCaller(link, secret).pipe(
    Effect.timeoutFail(noAnswer(handshakeMillis)),
    Effect.onError(() => Effect.sync(link.close))
  )
  admit()
  yield* Effect.addFinalizer(() => Effect.sync(link.close))
  return link
})

const listenOn = (host: string | undefined): Network["listen"] =>
  Effect.fnUntraced(function* (port, secret) {
    const sockets = yield* Mailbox.make<Socket>()
    const links = yield* Mailbox.make<Link>()
    const server = createServer((socket) => sockets.unsafeOffer(ignoreErrors(socket)))
    const bound = yield* Effect.mapError(listen(server, { host, port }), toLinkError)
    const shared = yield* makeSharedPort
    const connections = yield* FiberSet.make<void, never>()

    const accept = Effect.fnUntraced(function* (socket: Socket) {
      if (yield* shared.divert(socket)) return
      const { admit, link } = yield* wrap(socket)
      socket.resume()
      yield* proveAsListener(link, secret, admit).pipe(
        Effect.timeout(handshakeMillis),
        Effect.zipRight(links.offer(link)),
        Effect.zipRight(untilClosed(socket)),
        Effect.ignore,
        Effect.ensuring(Effect.sync(link.close))
      )
    })
    yield* Effect.forkScoped(drain(sockets, (socket) => FiberSet.run(connections, accept(socket))))
    return { port: bound, links, serveTorchStore: shared.serve }
  })

/** Listens on `host`, or on every interface if there is none. */
export const tcpNetwork = (host: string | undefined): Network => ({ listen: listenOn(host), dial, freePort })
