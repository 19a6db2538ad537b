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

/** How long etcd may take to confirm a new watch. */
const watchOpeningMillis = 8000

const eventsIn = ({ result }: typeof Watched.Type) =>
  result.canceled
    ? Effect.fail(unavailable(`it ended a watch: ${result.cancel_reason}`))
    : Effect.succeed(result.events)

const toChange = ({ kv, type }: (typeof Watched.Type)["result"]["events"][number]): Change =>
  type === "DELETE" ? { _tag: "Delete", key: kv.key } : { _tag: "Put", entry: toEntry(kv) }

/** etcd, through its v3 JSON gateway. */
export const etcdStore = (options: GatewayOptions): Effect.Effect<RemoteStore, never, Scope.Scope> =>
  Effect.map(makeGateway(options), ({ call, route, stream }) => {
    const required = <A>(reply: Effect.Effect<A | undefined, StoreError>) =>
      Effect.flatMap(reply, (value) =>
        value === undefined ? unavailable("it answered: not found") : Effect.succeed(value)
      )
    const range = (keys: object) => required(call("kv/range", keys, Range))

    /**
     * The watch opens at the present, and the snapshot is read afterwards. A watch from the snapshot's revision would
     * need history, which may be compacted by then; and older releases of etcd silently drop a deletion that is at the
     * very revision of a compaction. A watch that falls behind a compaction later is cancelled.
     */
    const watch = Effect.fnUntraced(function* (prefix: string) {
      // This finds a member that answers, and renews the token.
      yield* range({ key: base64(prefix) })
      const next = Effect.flatMap(yield* stream("watch", { create_request: prefixRange(prefix) }, Watched), eventsIn)
      yield* Effect.timeoutFail(next, {
        duration: watchOpeningMillis,
        onTimeout: () => unavailable("it does not confirm a watch")
      })
      const { header, kvs } = yield* range(prefixRange(prefix))
      const snapshot: Change = { _tag: "Snapshot", entries: kvs.map(toEntry) }
      const changes = Stream.mapConcat(Stream.repeatEffect(next), (events) =>
        events.filter(({ kv }) => kv.mod_revision > header.revision).map(toChange)
      )
      return Stream.concat(Stream.make(snapshot), changes)
    })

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
      get: (key) => Effect.map(range({ key: base64(key) }), ({ kvs }) => kvs.map(toEntry)[0]),
      list: (prefix) => Effect.map(range(prefixRange(prefix)), ({ kvs }) => kvs.map(toEntry)),
      watch: (prefix) => Stream.unwrapScoped(watch(prefix))
    }
  })
