import { createServer, type Socket } from "node:net"
import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import type * as Scope from "effect/Scope"
import {
  maxFrameBytes,
  protocolVersion,
  type SupervisorMessage,
  type WorkerMessage
} from "../../../services/Protocol.js"
import { frameParser, readingFor, type Written, writeFrame } from "../../platform/frames.js"
import {
  ignoreErrors,
  keepReadingAfterFailedWrites,
  makeBackpressure,
  nextTurn,
  withOnRead
} from "../../platform/sockets.js"
import { fromWorker, toWorker } from "../../worker/codec.js"
import type { ProcessHost } from "../spec/launcher.js"
import { startupFailure } from "../spec/startupFailure.js"
import { type Intake, makeIntake } from "./intake.js"

/** Workers are read no further while this much awaits the watchdog. */
const maxQueued = { events: 4096, bytes: 16 * 1024 * 1024 }
/** A worker that leaves this much unread loses its connection. */
const maxUnsent = { frames: 100_000, bytes: 2 * maxFrameBytes }
/** More than a socket holds. What comes beyond it after a rank's exit is from some other process. */
const maxLastWordsBytes = 4 * 1024 * 1024

export interface Listener {
  readonly attempt: number
  readonly ranks: ReadonlySet<number>
  /** `pid` is the one in the connection's `Hello`. */
  readonly said: (rank: number, message: WorkerMessage, pid: number | undefined) => void
  readonly disconnected: (rank: number) => void
  readonly refused: (rank: number | undefined, reason: string) => void
  readonly launching: () => void
  /** How many events await the watchdog. */
  readonly queued: () => number
}

/** The connections of one attempt. */
export interface Links {
  readonly send: (ranks: Iterable<number>, message: SupervisorMessage) => void
  /** The process behind each of the rank's connections, the oldest first. */
  readonly pids: (rank: number) => ReadonlyArray<number | undefined>
  /** Hears out a rank that has exited, then closes its connections and admits no more. */
  readonly finish: (rank: number) => Effect.Effect<void>
  /** Nobody reads the events any more, so that waiting for room would only block the workers' exit. */
  readonly stopWaiting: () => void
}

interface Connection {
  readonly socket: Socket
  readonly intake: Intake
  rank: number | undefined
  pid: number | undefined
  welcomed: boolean
  unsent: number
  closed?: true
}

const makeLinks = (listener: Listener) => {
  const nameless = new Set<Connection>()
  const byRank = new Map([...listener.ranks].map((rank) => [rank, new Set<Connection>()]))
  const finishing = new Set<number | undefined>()
  let arrivals = 0
  let queuedBytes = 0
  let waits = true

  const isFull = () => {
    const events = listener.queued()
    if (events === 0) queuedBytes = 0
    return events > maxQueued.events || queuedBytes > maxQueued.bytes
  }
  const backpressure = makeBackpressure(isFull)

  const close = (connection: Connection, reason?: string) => {
    connection.intake.flush()
    const { rank, socket } = connection
    if (reason !== undefined) listener.refused(rank, reason)
    connection.closed = true
    socket.destroy()
    if (rank === undefined) nameless.delete(connection)
    else if (byRank.get(rank)?.delete(connection) && byRank.get(rank)?.size === 0) listener.disconnected(rank)
  }

  const receive = (connection: Connection, frame: unknown): string | undefined => {
    if (connection.closed) return undefined
    const decoded = fromWorker.decode(frame)
    if (Either.isLeft(decoded)) return decoded.left
    const { attempt, message } = decoded.right
    if (message._tag === "Launching") return void listener.launching()
    if (connection.rank === undefined) {
      if (message._tag !== "Hello") return `its first message is ${message._tag}, not Hello`
      if (message.version !== protocolVersion) return `it speaks protocol ${message.version}, not ${protocolVersion}`
      const peers = attempt === listener.attempt ? byRank.get(message.rank) : undefined
      // A leftover of an earlier attempt, or of a rank that has ended, is no fault of this attempt.
      if (peers === undefined) {
        if (attempt === listener.attempt && !listener.ranks.has(message.rank)) return `rank ${message.rank} is not here`
        close(connection)
        return undefined
      }
      nameless.delete(connection)
      peers.add(connection)
      arrivals++
      connection.rank = message.rank
      connection.pid = message.pid
    }
    if (attempt === listener.attempt && (waits || !isFull())) listener.said(connection.rank, message, connection.pid)
    return undefined
  }

  const accept = (accepted: Socket) => {
    const intake = makeIntake((frame) => receive(connection, frame))
    const parse = frameParser(intake.take)
    const read = (chunk: Buffer) => {
      if (listener.queued() === 0) queuedBytes = 0
      queuedBytes += chunk.length
      const fault = parse(chunk)
      if (fault !== undefined) close(connection, fault)
      else if (waits && isFull() && !finishing.has(connection.rank)) backpressure.pause(socket)
    }
    const socket = ignoreErrors(withOnRead(accepted, readingFor(parse, read)))
    const connection: Connection = { socket, intake, rank: undefined, pid: undefined, welcomed: false, unsent: 0 }
    keepReadingAfterFailedWrites(socket)
    nameless.add(connection)
    arrivals++
    socket.on("close", () => close(connection))
    socket.resume()
  }

  const write = (connection: Connection, frame: Written) => {
    const { socket } = connection
    connection.unsent = socket.writableLength === 0 ? 0 : connection.unsent + 1
    if (connection.unsent > maxUnsent.frames || socket.writableLength > maxUnsent.bytes) {
      close(connection, "it does not read its messages")
    } else writeFrame(socket, frame)
  }

  const links: Links = {
    send: (ranks, message) => {
      const frame = toWorker.encode(message, listener.attempt)
      for (const rank of ranks) {
        for (const connection of byRank.get(rank) ?? []) {
          if (message._tag === "Welcome") {
            if (connection.welcomed) continue
            connection.welcomed = true
          }
          write(connection, frame)
        }
      }
    },
    pids: (rank) => [...(byRank.get(rank) ?? [])].map(({ pid }) => pid),
    // All that the rank wrote is in the kernel by now, perhaps on a connection not yet accepted. The end of the stream
    // may never come, as a child can hold it open; so read until a whole turn of the event loop brings nothing.
    finish: Effect.fnUntraced(function* (rank) {
      const own = byRank.get(rank) ?? new Set()
      const bytesRead = () => [...own].reduce((sum, { socket }) => sum + socket.bytesRead, 0)
      const limit = bytesRead() + maxLastWordsBytes
      finishing.add(rank)
      for (const { socket } of [...own, ...nameless]) backpressure.resume(socket)
      yield* nextTurn
      for (let seen = "", turns = 0; turns < 10_000 && bytesRead() < limit; turns++) {
        const now = `${arrivals} ${own.size} ${bytesRead()}`
        if (now === seen) break
        seen = now
        yield* nextTurn
      }
      for (const connection of own) close(connection)
      byRank.delete(rank)
    }),
    stopWaiting: () => {
      waits = false
      backpressure.resumeAll()
    }
  }

  const closeAll = () => {
    for (const connection of [...nameless, ...[...byRank.values()].flatMap((own) => [...own])]) {
      connection.closed = true
      connection.socket.destroy()
    }
    byRank.clear()
    backpressure.resumeAll()
  }
  return { links, accept, closeAll }
}

/** Lends the job's socket to an attempt. Connections end with the scope. */
export type Control = (listener: Listener) => Effect.Effect<Links, never, Scope.Scope>

export const makeControl = Effect.fnUntraced(function* (host: Pick<ProcessHost, "listen">, path: string) {
  // A warm rank may connect before its attempt listens.
  const early: Array<Socket> = []
  let accept: ((socket: Socket) => void) | undefined
  const server = createServer({ pauseOnConnect: true }, (socket) => {
    ignoreErrors(socket)
    if (accept) accept(socket)
    else early.push(socket)
  })
  yield* Effect.addFinalizer(() =>
    Effect.sync(() => {
      for (const socket of early) socket.destroy()
    })
  )
  yield* Effect.mapError(host.listen(server, path), startupFailure)
  const control: Control = (listener) =>
    Effect.acquireRelease(
      Effect.sync(() => {
        const made = makeLinks(listener)
        accept = made.accept
        for (const socket of early.splice(0)) made.accept(socket)
        return made
      }),
      ({ closeAll }) =>
        Effect.sync(() => {
          accept = undefined
          closeAll()
        })
    ).pipe(Effect.map(({ links }) => links))
  return control
})
