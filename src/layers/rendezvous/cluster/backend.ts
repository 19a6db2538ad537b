import type * as Effect from "effect/Effect"
import type { Listener, Network } from "../network/Network.js"
import type { RemoteStore } from "../store/Store.js"
import type { Expectations } from "./absence.js"
import type { Keys, Terms } from "./records.js"

/** A store, and what membership must know about its kind. */
export interface Backend {
  readonly store: RemoteStore
  readonly network: Network
  /** For messages. */
  readonly endpoint: string
  /** Part of the secret of the links between agents. */
  readonly secret: string
  /** Whether the store outlives a job. One that does not is never taken over from a job that has ended. */
  readonly durable: boolean
  /** Whether the store is in this process. */
  readonly isHere: () => boolean
  /** The store's listener, if it is in this process and can be reached at this node's address. */
  readonly listener?: (() => Listener | undefined) | undefined
  /** Said when the store is lost, and when it was never found. */
  readonly adviceOnLoss: string
  readonly causesOfAbsence: ReadonlyArray<string>
  /** The network interface that gloo must be told of, given this node's address. */
  readonly interfaceFor: (address: string) => Effect.Effect<string | undefined>
}

/** A node's settings, checked and with their defaults. Times are in milliseconds. */
export interface NodeSettings extends Expectations {
  readonly keys: Keys
  readonly terms: Terms
  readonly host: string
  readonly pid: number
  /** Unique among all agents, ever. */
  readonly id: string
  /** A secret of this agent's own. */
  readonly key: string
  readonly runName: string
  readonly nodeRank: number | undefined
  readonly address: string | undefined
  readonly role?: string | undefined
  readonly lastCall: number
  /** For warnings from before there is a journal. */
  readonly warn: (message: string) => Effect.Effect<void>
}

export const linkSecret = (backend: Backend, key: string): string => `${key}:${backend.secret}`
