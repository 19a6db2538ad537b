import * as Effect from "effect/Effect"
import * as Schema from "effect/Schema"
import type * as Scope from "effect/Scope"
import * as Stream from "effect/Stream"
import { type GatewayOptions, makeGateway } from "./gateway.js"
import { type Change, type Entry, type RemoteStore, StoreError } from "./Store.js"

/* The gateway writes 64-bit numbers as strings and bytes as base64, and leaves out every zero value. */

const orElse = <A, I>(schema: Schema.Schema<A, I>, fallback: A) =>
  Schema.optionalWith(schema, { default: () => fallback })
const Count = orElse(Schema.NumberFromString, 0)
const Text = orElse(Schema.StringFromBase64, "")

const KeyValue = Schema.Struct({ key: Text, value: Text, mod_revision: Count, create_revision: Count })
const header = Schema.Struct({ revision: Count })
const Granted = Schema.Struct({ ID: Schema.String })
const Renewed = Schema.Struct({ result: Schema.Struct({ TTL: Count }) })
const Done = Schema.Struct({ header, succeeded: orElse(Schema.Boolean, false) })
const Range = Schema.Struct({ header, kvs: orElse(Schema.Array(KeyValue), []) })
const Watched = Schema.Struct({
  result: Schema.Struct({
    canceled: orElse(Schema.Boolean, false),
    cancel_reason: orElse(Schema.String, "its history was compacted"),
    events: orElse(Schema.Array(Schema.Struct({ type: orElse(Schema.String, "PUT"), kv: KeyValue })), [])
  })
})

const base64 = (text: string) => Buffer.from(text).toString("base64")

/** The range of keys with this prefix. No UTF-8 text has the byte 0xff, so they all sort before `range_end`. */
const prefixRange = (prefix: string) => ({
  key: base64(prefix),
  range_end: Buffer.concat([Buffer.from(prefix), Buffer.of(0xff)]).toString("base64")
})

const toEntry = ({ create_revision, key, mod_revision, value }: typeof KeyValue.Type): Entry => ({
  key,
  value,
  revision: mod_revision,
  created: create_revision
})

const unavailable = (reason: string) => new StoreError({ kind: "unavailable", reason })

const toChanges = ({ result }: typeof Watched.Type): Stream.Stream<Change, StoreError> =>
  result.canceled
    ? Stream.fail(unavailable(`it ended a watch: ${result.cancel_reason}`))
    : Stream.fromIterable(
        result.events.map(
          ({ kv, type }): Change =>
            type === "DELETE" ? { _tag: "Delete", key: kv.key } : { _tag: "Put", entry: toEntry(kv) }
        )
      )

/** etcd, through its v3 JSON gateway. */
export const etcdStore = (options: GatewayOptions): Effect.Effect<RemoteStore, never, Scope.Scope> =>
  Effect.map(makeGateway(options), ({ call, route, stream }) => {
    const required = <A>(reply: Effect.Effect<A | undefined, StoreError>) =>
      Effect.flatMap(reply, (value) =>
        value === undefined ? unavailable("it answered: not found") : Effect.succeed(value)
      )
    const range = (prefix: string) => required(call("kv/range", prefixRange(prefix), Range))

    return {
      route,
      grant: (ttl) =>
        Effect.map(required(call("lease/grant", { TTL: Math.ceil(ttl / 1000) }, Granted)), ({ ID }) => ID),
      renew: (ID) => Effect.map(call("lease/keepalive", { ID }, Renewed), (reply) => (reply?.result.TTL ?? 0) > 0),
      revoke: (ID) => Effect.asVoid(call("lease/revoke", { ID }, Done)),
      put: (name, value, { ifRevision, lease } = {}) => {
        const key = base64(name)
        const compare =
          ifRevision === undefined ? [] : [{ key, target: "MOD", result: "EQUAL", mod_revision: `${ifRevision}` }]
        const success = [{ request_put: { key, value: base64(value), lease } }]
        return Effect.map(call("kv/txn", { compare, success }, Done), (reply) => reply?.succeeded === true)
      },
      list: (prefix) => Effect.map(range(prefix), ({ kvs }) => kvs.map(toEntry)),
      watch: (prefix) =>
        Stream.flatMap(range(prefix), ({ header, kvs }) => {
          const create_request = { ...prefixRange(prefix), start_revision: `${header.revision + 1}` }
          const snapshot: Change = { _tag: "Snapshot", entries: kvs.map(toEntry) }
          return Stream.concat(
            Stream.make(snapshot),
            Stream.flatMap(stream("watch", { create_request }, Watched), toChanges)
          )
        })
    }
  })
