import * as Deferred from "effect/Deferred"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as FiberMap from "effect/FiberMap"
import * as FiberSet from "effect/FiberSet"
import * as Mailbox from "effect/Mailbox"
import * as Schema from "effect/Schema"
import * as Scope from "effect/Scope"
import * as Stream from "effect/Stream"
import { drain, type Link, type LinkError, type Listener, type Route } from "../network/Network.js"
import { Change, Conditions, Entry, type RemoteStore, type Store, StoreError } from "./Store.js"

/* The server and the client of a store that one agent hosts for the others. An answer carries its request's id. */

const Call = Schema.Union(
  Schema.TaggedStruct("grant", { ttl: Schema.Positive }),
  Schema.TaggedStruct("renew", { lease: Schema.String }),
  Schema.TaggedStruct("revoke", { lease: Schema.String }),
  Schema.TaggedStruct("put", { key: Schema.String, value: Schema.String, conditions: Conditions }),
  /** With `exact`, only the key that is the prefix is wanted. A host of an earlier release gives the others too. */
  Schema.TaggedStruct("list", { prefix: Schema.String, exact: Schema.optional(Schema.Boolean) }),
  Schema.TaggedStruct("watch", { prefix: Schema.String }),
  Schema.TaggedStruct("unwatch", {})
)
type Call = typeof Call.Type

const decodeRequest = Schema.decodeUnknown(Schema.Struct({ id: Schema.Int, call: Call }))
const decodeAnswer = Schema.decodeUnknown(Schema.Struct({ id: Schema.Int, value: Schema.Unknown }))
const Entries = Schema.Array(Entry)

/** The frames that carry a change, by request id. Clients number their requests alike, so they share a few frames. */
const framesOf = new WeakMap<Change, Map<number, object>>()

const sharedFrame = (id: number, value: Change) => {
  const frames = framesOf.get(value) ?? new Map<number, object>()
  const frame = frames.get(id) ?? { id, value }
  framesOf.set(value, frames.set(id, frame))
  return frame
}

const serveLink = Effect.fnUntraced(function* (store: Store, link: Link) {
  const watches = yield* FiberMap.make<number>()
  const leases = new Set<string>()
  // A dead agent's socket closes long before its lease would expire, so the close ends its leases at once.
  yield* Effect.addFinalizer(() => Effect.ignore(Effect.forEach(leases, store.revoke)))

  const handle = ({ call, id }: { readonly id: number; readonly call: Call }): Effect.Effect<unknown, StoreError> => {
    const answer = (value: unknown) => Effect.sync(() => link.send({ id, value }))
    switch (call._tag) {
      case "grant":
        return Effect.flatMap(store.grant(call.ttl), (lease) => {
          leases.add(lease)
          return answer(lease)
        })
      case "renew":
        return Effect.flatMap(store.renew(call.lease), answer)
      case "revoke":
        return Effect.zipRight(store.revoke(call.lease), answer(true))
      case "put":
        return Effect.flatMap(store.put(call.key, call.value, call.conditions), answer)
      case "list":
        return call.exact
          ? Effect.flatMap(store.get(call.prefix), (entry) => answer(entry === undefined ? [] : [entry]))
          : Effect.flatMap(store.list(call.prefix), answer)
      case "watch": {
        const forward = (change: Change) => Effect.sync(() => link.sendShared(sharedFrame(id, change)))
        return FiberMap.run(watches, id, Stream.runForEach(store.watch(call.prefix), forward))
      }
      case "unwatch":
        return FiberMap.remove(watches, id)
    }
  }
  yield* drain(link.incoming, (frame) => Effect.flatMap(decodeRequest(frame), handle))
}, Effect.scoped)

/** Serves `store` until the scope closes. Gives an effect that waits until no client is left. */
export const serveStore = (store: Store, listener: Listener): Effect.Effect<Effect.Effect<void>, never, Scope.Scope> =>
  Effect.gen(function* () {
    const clients = yield* FiberSet.make<void, never>()
    const serve = (link: Link) => serveLink(store, link).pipe(Effect.ignore, Effect.ensuring(Effect.sync(link.close)))
    yield* Effect.forkScoped(drain(listener.links, (link) => FiberSet.run(clients, serve(link))))
    return FiberSet.awaitEmpty(clients)
  })

interface Waiter {
  readonly answer: (value: unknown) => void
  readonly fail: (error: StoreError) => void
}

interface Connection {
  readonly link: Link
  readonly waiters: Map<number, Waiter>
  open: boolean
}

const closed = new StoreError({ kind: "unavailable", reason: "the connection was closed" })
const garbled = new StoreError({ kind: "unavailable", reason: "its answer was not understood" })
const kinds = { refused: "gone", denied: "denied", foreign: "unavailable", unreachable: "unavailable" } as const

/** The client. It connects on first use, and again after a loss. A call waits for as long as its connection lasts. */
export const hostedStore = (
  dial: Effect.Effect<Link, LinkError, Scope.Scope>
): Effect.Effect<RemoteStore, never, Scope.Scope> =>
  Effect.gen(function* () {
    const scope = yield* Effect.scope
    const oneAtATime = (yield* Effect.makeSemaphore(1)).withPermits(1)
    let current: Connection | undefined
    let route: Route | undefined
    let lastId = 0

    const read = (connection: Connection) =>
      drain(connection.link.incoming, (frame) =>
        Effect.map(decodeAnswer(frame), ({ id, value }) => connection.waiters.get(id)?.answer(value))
      ).pipe(
        Effect.ignore,
        Effect.ensuring(
          Effect.sync(() => {
            connection.open = false
            connection.link.close()
            for (const waiter of connection.waiters.values()) waiter.fail(closed)
          })
        ),
        Effect.interruptible
      )

    const connect = Effect.gen(function* () {
      if (current?.open) return current
      const link = yield* Effect.mapError(
        Scope.extend(dial, scope),
        ({ kind, reason }) => new StoreError({ kind: kinds[kind], reason })
      )
      const connection: Connection = { link, waiters: new Map(), open: true }
      yield* Effect.forkIn(read(connection), scope)
      route = link.route
      current = connection
      return connection
    })
    const connection = Effect.suspend(() => (current?.open ? Effect.succeed(current) : oneAtATime(connect)))

    const send = (call: Call, waiter: Waiter) =>
      Effect.flatMap(connection, (on) =>
        Effect.acquireRelease(
          Effect.sync(() => {
            const id = ++lastId
            on.waiters.set(id, waiter)
            if (on.open) on.link.send({ id, call })
            else waiter.fail(closed)
            return id
          }),
          (id) =>
            Effect.sync(() => {
              on.waiters.delete(id)
              if (call._tag === "watch") on.link.send({ id, call: { _tag: "unwatch" } })
            })
        )
      )

    const decode = <A>(schema: Schema.Schema<A>, value: unknown) =>
      Effect.mapError(Schema.decodeUnknown(schema)(value), () => garbled)

    const ask = <A>(call: Call, schema: Schema.Schema<A>) =>
      Effect.gen(function* () {
        const reply = yield* Deferred.make<unknown, StoreError>()
        yield* send(call, {
          answer: (value) => Deferred.unsafeDone(reply, Effect.succeed(value)),
          fail: (error) => Deferred.unsafeDone(reply, Effect.fail(error))
        })
        return yield* decode(schema, yield* reply)
      }).pipe(Effect.scoped)

    const watch = Effect.fnUntraced(function* (prefix: string) {
      const changes = yield* Mailbox.make<unknown, StoreError>()
      yield* send(
        { _tag: "watch", prefix },
        { answer: (value) => changes.unsafeOffer(value), fail: (error) => changes.unsafeDone(Exit.fail(error)) }
      )
      return Stream.mapEffect(Mailbox.toStream(changes), (change) => decode(Change, change))
    })

    return {
      route: () => route,
      grant: (ttl) => ask({ _tag: "grant", ttl }, Schema.String),
      renew: (lease) => ask({ _tag: "renew", lease }, Schema.Boolean),
      revoke: (lease) => Effect.asVoid(ask({ _tag: "revoke", lease }, Schema.Boolean)),
      put: (key, value, conditions = {}) => ask({ _tag: "put", key, value, conditions }, Schema.Boolean),
      get: (key) =>
        Effect.map(ask({ _tag: "list", prefix: key, exact: true }, Entries), (all) =>
          all.find((entry) => entry.key === key)
        ),
      list: (prefix) => ask({ _tag: "list", prefix }, Entries),
      watch: (prefix) => Stream.unwrapScoped(watch(prefix))
    }
  })
