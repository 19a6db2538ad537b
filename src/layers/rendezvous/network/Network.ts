import * as Data from "effect/Data"
import * as Effect from "effect/Effect"
import type * as Mailbox from "effect/Mailbox"
import type * as Scope from "effect/Scope"
import type { WorkerGroupStartupFailedError } from "../../../errors/worker.js"
import type { Channel } from "../../../services/Rendezvous.js"

export interface Endpoint {
  readonly host: string
  readonly port: number
}

export const formatEndpoint = ({ host, port }: Endpoint): string => `${host.includes(":") ? `[${host}]` : host}:${port}`

/** The IP addresses at the two ends of a connection. */
export interface Route {
  readonly local: string
  readonly remote: string
}

/** A connection between two agents that have proved the same secret. */
export interface Link extends Channel {
  readonly route: Route
  /** As `send`, for a frame of plain JSON that goes on many links. Its text is made and held once. */
  readonly sendShared: (frame: object) => void
}

export interface TorchStoreOptions {
  readonly worldSize: number
  /** Hears why a client's connection was closed, which the client is never told. */
  readonly onRefusal: (reason: string) => void
}

export interface Listener {
  readonly port: number
  /** Serves an empty PyTorch store on the same port, to anyone, until the scope closes. */
  readonly serveTorchStore?: ((options: TorchStoreOptions) => Effect.Effect<void, never, Scope.Scope>) | undefined
  readonly links: Mailbox.ReadonlyMailbox<Link>
}

/**
 * `refused`: nothing listens there, or for a listener, the port is taken. `denied`: the secrets or versions differ.
 * `foreign`: what answered is no agent.
 */
export class LinkError extends Data.TaggedError("LinkError")<{
  readonly kind: "refused" | "unreachable" | "denied" | "foreign"
  readonly reason: string
}> {}

/** How agents reach one another. An empty secret turns the proof off. Links close with their scope. */
export interface Network {
  readonly listen: (port: number, secret: string) => Effect.Effect<Listener, LinkError, Scope.Scope>
  readonly dial: (endpoint: Endpoint, secret: string) => Effect.Effect<Link, LinkError, Scope.Scope>
  /** A port on which rank 0 can host PyTorch's store, should this node get that rank. */
  readonly freePort: Effect.Effect<number, WorkerGroupStartupFailedError, Scope.Scope>
}

/** Handles a mailbox's messages in order, until it ends. */
export const drain = <A, E, R>(
  mailbox: Mailbox.ReadonlyMailbox<A>,
  handle: (message: A) => Effect.Effect<unknown, E, R>
): Effect.Effect<void, E, R> =>
  Effect.gen(function* () {
    for (;;) {
      const [messages, done] = yield* mailbox.takeAll
      for (const message of messages) yield* handle(message)
      if (done) return
    }
  })
