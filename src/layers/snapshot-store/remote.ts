/** A holder's calls, over a channel between two nodes. */
import * as Deferred from "effect/Deferred"
import * as Effect from "effect/Effect"
import * as FiberSet from "effect/FiberSet"
import * as Mailbox from "effect/Mailbox"
import * as Record from "effect/Record"
import * as Schema from "effect/Schema"
import type * as Scope from "effect/Scope"
import * as Stream from "effect/Stream"
import type { Channel, Channels, Contact } from "../../services/Rendezvous.js"
import {
  type AnswerOf,
  type CallName,
  type HolderCalls,
  HolderError,
  holderCalls,
  type RequestOf
} from "../../services/SnapshotStore.js"

type Codec<Name extends CallName, Side extends 0 | 1, A> = Schema.Schema<A, (typeof holderCalls)[Name][Side]["Encoded"]>

/** This type shows the compiler that a call's Schemas fit its function. */
const schemas: {
  readonly [Name in CallName]: readonly [Codec<Name, 0, RequestOf<Name>>, Codec<Name, 1, AnswerOf<Name>>]
} = holderCalls

/** These fields go beside those of the request or the answer, whose `bytes` must stay at the top of the frame. */
const Asking = Schema.Struct({ call: Schema.Literal(...Record.keys(holderCalls)), number: Schema.Int })
const Answering = Schema.Struct({ number: Schema.Int, error: Schema.optional(Schema.String) })

const garbled = new HolderError({ message: "another node sent a message that was not understood" })

const decode = <A, I>(schema: Schema.Schema<A, I>, frame: unknown) =>
  Effect.mapError(Schema.decodeUnknown(schema)(frame), () => garbled)

const encode = <A, I>(schema: Schema.Schema<A, I>, value: A, beside: object): object =>
  Object.assign(beside, Schema.encodeSync(schema)(value))

const each = <E>(channel: Channel, handle: (frame: unknown) => Effect.Effect<unknown, E>) =>
  Stream.runForEach(Mailbox.toStream(channel.incoming), handle).pipe(
    Effect.ignore,
    Effect.ensuring(Effect.sync(channel.close))
  )

/** Answers other nodes' calls until the scope closes. */
export const serveHolder = Effect.fnUntraced(function* (channels: Channels, holder: HolderCalls) {
  const fibers = yield* FiberSet.make<void, never>()
  const answer = <Name extends CallName>(call: Name, frame: unknown, number: number) =>
    decode(schemas[call][0], frame).pipe(
      Effect.flatMap(holder[call]),
      Effect.match({
        onSuccess: (value) => encode(schemas[call][1], value, { number }),
        onFailure: ({ message }) => ({ number, error: message })
      })
    )
  const serve = (channel: Channel) =>
    each(channel, (frame) =>
      Effect.flatMap(decode(Asking, frame), ({ call, number }) =>
        FiberSet.run(fibers, Effect.map(answer(call, frame, number), channel.send))
      )
    )
  yield* Effect.forkScoped(
    Stream.runForEach(Mailbox.toStream(channels.accepted), (channel) => FiberSet.run(fibers, serve(channel)))
  )
})

interface Connection {
  readonly channel: Deferred.Deferred<Channel, HolderError>
  readonly waiters: Map<number, Deferred.Deferred<unknown, HolderError>>
}

/** Gives the holder at a contact. Its channel is opened by the first call, and again by the first after a loss. */
export const makeReach = Effect.fnUntraced(function* (
  channels: Pick<Channels, "open">
): Effect.fn.Return<(contact: Contact) => HolderCalls, never, Scope.Scope> {
  const fibers = yield* FiberSet.make<void, never>()
  const connections = new Map<string, Connection>()
  let numbers = 0

  const run = (contact: Contact, { channel, waiters }: Connection) => {
    const hear = (frame: unknown) =>
      Effect.tap(decode(Answering, frame), ({ error, number }) => {
        const waiter = waiters.get(number)
        const outcome = error === undefined ? Effect.succeed(frame) : new HolderError({ message: error })
        return waiter && Deferred.completeWith(waiter, outcome)
      })
    return channels.open(contact).pipe(
      Effect.tap((opened) => Deferred.succeed(channel, opened)),
      Effect.flatMap((opened) => each(opened, hear)),
      Effect.match({ onSuccess: () => "it closed the connection", onFailure: ({ reason }) => reason }),
      Effect.flatMap((reason) => {
        connections.delete(contact.key)
        const error = new HolderError({ message: `the node at ${contact.host} cannot be reached: ${reason}` })
        const fail = <A>(waiter: Deferred.Deferred<A, HolderError>) => Deferred.fail(waiter, error)
        return Effect.zipRight(fail(channel), Effect.forEach([...waiters.values()], fail, { discard: true }))
      }),
      Effect.scoped,
      Effect.interruptible
    )
  }

  const ask = Effect.fnUntraced(function* (contact: Contact, frame: (number: number) => object) {
    const number = ++numbers
    const answer = yield* Deferred.make<unknown, HolderError>()
    const fresh: Connection = { channel: yield* Deferred.make<Channel, HolderError>(), waiters: new Map() }
    const connection = connections.get(contact.key) ?? fresh
    connections.set(contact.key, connection)
    connection.waiters.set(number, answer)
    if (connection === fresh) yield* FiberSet.run(fibers, run(contact, fresh))
    return yield* Effect.tap(connection.channel, (channel) => channel.send(frame(number))).pipe(
      Effect.zipRight(answer),
      Effect.ensuring(Effect.sync(() => connection.waiters.delete(number)))
    )
  })

  return (contact) => {
    const remote =
      <Name extends CallName>(call: Name) =>
      (request: RequestOf<Name>) =>
        ask(contact, (number) => encode(schemas[call][0], request, { call, number })).pipe(
          Effect.flatMap((frame) => decode(schemas[call][1], frame))
        )
    // Each key gets the function of its own name, which TypeScript cannot follow.
    return Record.map(holderCalls, (_, call) => remote(call)) as HolderCalls
  }
})
