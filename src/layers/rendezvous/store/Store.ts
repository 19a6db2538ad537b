import * as Data from "effect/Data"
import type * as Effect from "effect/Effect"
import * as Schema from "effect/Schema"
import type * as Stream from "effect/Stream"
import type { Route } from "../network/Network.js"

/** `revision` is that of the key's last write, and `created` that of its first. Both count the whole store's writes. */
export const Entry = Schema.Struct({
  key: Schema.String,
  value: Schema.String,
  revision: Schema.Number,
  created: Schema.Number
})
export type Entry = typeof Entry.Type

export const Change = Schema.Union(
  Schema.TaggedStruct("Snapshot", { entries: Schema.Array(Entry) }),
  Schema.TaggedStruct("Put", { entry: Entry }),
  Schema.TaggedStruct("Delete", { key: Schema.String })
)
export type Change = typeof Change.Type

export const Conditions = Schema.Struct({
  /** The key is deleted when this lease ends. */
  lease: Schema.optional(Schema.String),
  /** Write only if this is the key's revision; 0 means that it must not exist. */
  ifRevision: Schema.optional(Schema.Number)
})
export type Conditions = typeof Conditions.Type

/**
 * A write that fails may have been applied all the same. `unavailable` may pass, `gone` says that the store's process
 * has ended, and `denied` that the store will not have this client. A `readOnly` store, such as a full one, takes no
 * writes, and may still renew leases. A write that is `tooLarge` was not applied, and never will be.
 */
export class StoreError extends Data.TaggedError("StoreError")<{
  readonly kind: "unavailable" | "gone" | "denied" | "readOnly" | "tooLarge"
  readonly reason: string
  /** Every member of the store would answer the same. */
  readonly ofCluster?: boolean
}> {}

/** The key-value store that holds a job's membership: a small part of etcd's API. Every operation is linearizable. */
export interface Store {
  /** A lease that ends no sooner than `ttlMillis` after its last renewal. */
  readonly grant: (ttlMillis: number) => Effect.Effect<string, StoreError>
  /** False if the lease has ended. */
  readonly renew: (lease: string) => Effect.Effect<boolean, StoreError>
  readonly revoke: (lease: string) => Effect.Effect<void, StoreError>
  /** False, with nothing written, if the revision differs or the lease has ended. */
  readonly put: (key: string, value: string, conditions?: Conditions) => Effect.Effect<boolean, StoreError>
  readonly get: (key: string) => Effect.Effect<Entry | undefined, StoreError>
  readonly list: (prefix: string) => Effect.Effect<ReadonlyArray<Entry>, StoreError>
  /** A snapshot, then every later change in order. It fails rather than miss one. */
  readonly watch: (prefix: string) => Stream.Stream<Change, StoreError>
}

export interface RemoteStore extends Store {
  /** The addresses at both ends of a connection that has worked. The local one is what this node advertises. */
  readonly route: () => Route | undefined
}
