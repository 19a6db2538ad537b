import type * as Effect from "effect/Effect"
import type { Listener, Network } from "../network/Network.js"
import type { RemoteStore } from "../store/Store.js"
import type { Keys, Terms } from "./records.js"
import type { Expectations } from "./startupTimeout.js"

/** A store and a network, with what differs between etcd and a hosted store. */
export interface Backend {
  readonly store: RemoteStore
  readonly network: Network
  /** The store's address, as messages show it. */
  readonly endpoint: string
  /** The user's token. It is part of the secret of the links between agents. */
  readonly secret: string
  /** Whether the store outlives a job. If it does not, no new job starts in it once its job has ended. */
  readonly durable: boolean
  readonly isHostedHere: () => boolean
  /** The store's listener, if it is in this process and can be reached at this node's address. */
  readonly listener?: (() => Listener | undefined) | undefined
  /** Advice for the error when the store is lost. */
  readonly adviceOnLoss: string
  /** Likely causes for the error when the store was never reached. */
  readonly causesIfUnreachable: ReadonlyArray<string>
  /** The network interface that gloo must be told of, given this node's address. */
  readonly interfaceFor: (address: string) => Effect.Effect<string | undefined>
}

/** A node's settings, checked and with their defaults. Times are in milliseconds. */
export interface NodeSettings extends Expectations {
  readonly keys: Keys
  readonly terms: Terms
  readonly host: string
  readonly pid: number
  /** This agent's id, which no other agent ever has. */
  readonly id: string
  /** This agent's random part of the secret of links to it. */
  readonly key: string
  readonly runName: string
  readonly nodeRank: number | undefined
  readonly address: string | undefined
  readonly role?: string | undefined
  readonly lastCall: number
  /** How long a stopped node with no workers keeps hosting the store, so that the others can save. */
  readonly shutdownTimeout: number
  /** Shows a warning without the journal, which may not exist yet. */
  readonly warn: (message: string) => Effect.Effect<void>
  /** Hears that another node was refused. */
  readonly onRefusal: (node: string, reason: string) => Effect.Effect<void>
}

export const linkSecret = (backend: Backend, key: string): string => `${key}:${backend.secret}`
