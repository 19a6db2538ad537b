import { createServer, type Socket } from "node:net"
import * as Effect from "effect/Effect"
import * as ExecutionStrategy from "effect/ExecutionStrategy"
import * as Exit from "effect/Exit"
import * as FiberSet from "effect/FiberSet"
import * as Mailbox from "effect/Mailbox"
import * as Scope from "effect/Scope"
import { maxFrameBytes } from "../../services/Protocol.js"
import { frameParser, toWritten, writeFrame } from "../platform/frames.js"
import { listen } from "../platform/listen.js"
import { connectTcp, ignoreErrors, untilClosed } from "../platform/sockets.js"
import { routeOf } from "./network/address.js"
import { smallShare } from "./network/descriptors.js"
import { freePort } from "./network/freePort.js"
import { proveAsCaller, proveAsListener } from "./network/handshake.js"
import { drain, type Endpoint, type Link, LinkError, type Network } from "./network/Network.js"
import { makeWaitingSockets } from "./network/waitingSockets.js"
import { makeSharedPort } from "./torch-store/sharedPort.js"

export interface TcpOptions {
  /** How many nodes may dial at once. */
  readonly nodes?: number | undefined
  /** The store's ports. One may be free just now and among those that the kernel hands out, and must stay free. */
  readonly storePorts?: ReadonlyArray<number> | undefined
  /** Hears of each caller that spoke as an agent, and was refused. */
  readonly onRefusal?: ((address: string, reason: string) => Effect.Effect<void>) | undefined
}

/** How many connections to a port may be unproved at once, beyond one for each node. */
const spareHandshakes = 256
/** How long a refused caller has to read why. */
const refusalMillis = 1000
/** What a peer may send, and how long it may take, before it has proved the secret. */
const handshakeBytes = 4096
const handshakeMillis = 10_000
const connectMillis = 5000
/** How long a closed link may take to deliver what was sent on it. */
const flushMillis = 5000
/** A worker's largest frame, and room for what a relay puts around it. */
const frameBytes = maxFrameBytes + 1024 * 1024

const sharedBytes = new WeakMap<object, Buffer>()

const bytesOf = (frame: object) => {
  const bytes = sharedBytes.get(frame) ?? Buffer.from(`${JSON.stringify(frame)}\n`)
  sharedBytes.set(frame, bytes)
  return bytes
}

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
    sendShared: (frame) => void (socket.writable && socket.write(bytesOf(frame))),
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

const nothingListens = new LinkError({ kind: "refused", reason: "nothing listens there" })

const toLinkError = (error: NodeJS.ErrnoException) => {
  if (error.code === "ECONNREFUSED") return nothingListens
  if (error.code === "EADDRINUSE") return new LinkError({ kind: "refused", reason: "the port is in use" })
  const reason = error.syscall === "getaddrinfo" ? "its name does not resolve" : error.message || `${error.code}`
  return new LinkError({ kind: "unreachable", reason })
}

const noAnswer = (duration: number) => ({
  duration,
  onTimeout: () => new LinkError({ kind: "unreachable", reason: "it does not answer" })
})

/** The kernel may choose the very port that is dialled as the caller's own, and TCP then connects the socket to itself. */
const reachedItself = (socket: Socket) =>
  socket.localPort === socket.remotePort && socket.localAddress === socket.remoteAddress

const open = (endpoint: Endpoint) =>
  connectTcp(endpoint).pipe(
    Effect.mapError(toLinkError),
    Effect.filterOrFail(
      (socket) => !reachedItself(socket),
      (socket) => {
        // A close would hold the port for a minute, against the node that is to listen on it.
        socket.resetAndDestroy()
        return nothingListens
      }
    ),
    Effect.timeoutFail(noAnswer(connectMillis))
  )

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

/** Listens on `port`, or with 0 on one that is not among `avoided`. */
const bind = (
  onSocket: (socket: Socket) => void,
  address: { readonly host: string | undefined; readonly port: number },
  avoided: ReadonlyArray<number>
): Effect.Effect<number, Error, Scope.Scope> =>
  Effect.gen(function* () {
    const scope = yield* Scope.fork(yield* Effect.scope, ExecutionStrategy.sequential)
    const port = yield* Scope.extend(listen(createServer(onSocket), address), scope)
    if (address.port !== 0 || !avoided.includes(port)) return port
    // It is held meanwhile, or the kernel might give it again.
    return yield* Effect.ensuring(bind(onSocket, address, avoided), Scope.close(scope, Exit.void))
  })

const listenOn = (host: string | undefined, { nodes = 0, onRefusal, storePorts = [] }: TcpOptions): Network["listen"] =>
  Effect.fnUntraced(function* (port, secret) {
    const sockets = yield* Mailbox.make<Socket>()
    const links = yield* Mailbox.make<Link>()
    const unproved = makeWaitingSockets(smallShare(spareHandshakes + nodes))
    const onSocket = (socket: Socket) => {
      unproved.add(ignoreErrors(socket))
      sockets.unsafeOffer(socket)
    }
    const bound = yield* Effect.mapError(bind(onSocket, { host, port }, storePorts), toLinkError)
    const shared = yield* makeSharedPort(unproved.release)
    const connections = yield* FiberSet.make<void, never>()

    const accept = Effect.fnUntraced(function* (socket: Socket) {
      if (yield* shared.divert(socket)) return
      const { admit, link } = yield* wrap(socket)
      socket.resume()
      const serve = Effect.suspend(() => {
        unproved.release(socket)
        return Effect.zipRight(links.offer(link), untilClosed(socket))
      })
      const turnAway = Effect.fnUntraced(function* ({ kind, reason }: LinkError) {
        link.close()
        if (kind === "denied" && onRefusal) yield* onRefusal(link.route.remote, reason)
        yield* Effect.timeoutOption(untilClosed(socket), refusalMillis)
        socket.destroy()
      })
      yield* proveAsListener(link, secret, admit).pipe(
        Effect.timeoutFail(noAnswer(handshakeMillis)),
        Effect.matchEffect({ onSuccess: () => serve, onFailure: turnAway }),
        Effect.ensuring(Effect.sync(link.close))
      )
    })
    yield* Effect.forkScoped(drain(sockets, (socket) => FiberSet.run(connections, accept(socket))))
    return { port: bound, links, serveTorchStore: shared.serve }
  })

/** Listens on `host`, or on every interface if there is none. */
export const tcpNetwork = (host: string | undefined, options: TcpOptions = {}): Network => ({
  listen: listenOn(host, options),
  dial,
  freePort
})
