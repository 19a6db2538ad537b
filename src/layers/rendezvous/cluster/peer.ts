import * as Deferred from "effect/Deferred"
import * as Effect from "effect/Effect"
import * as Predicate from "effect/Predicate"
import * as Schema from "effect/Schema"
import type * as Scope from "effect/Scope"
import { Ranks } from "../../../errors/fields.js"
import { formatDuration } from "../../../errors/format.js"
import { Verdict } from "../../../services/Attempt.js"
import { WorkerCommand, WorkerEvent } from "../../../services/WorkerGroup.js"
import { drain, type Link } from "../network/Network.js"
import type { Member } from "./records.js"
import type { StoreSession } from "./storeSession.js"
import { WatchedValue } from "./watchedValue.js"

/* The link between an attempt's leader and one other member. It lasts for one attempt and is never made again. */

/** The first frame of a link. */
export const Hello = Schema.Struct({ round: Schema.Int, id: Schema.String })

/**
 * A heartbeat. `sent` is on the sender's clock and comes back as `echo`, so each end knows when the other last heard
 * it. `answer` asks for a heartbeat in return at once. `deciding` says that the attempt is over, and that the sender is
 * storing its verdict.
 */
const Beat = Schema.TaggedStruct("Beat", {
  sent: Schema.Number,
  echo: Schema.Number,
  answer: Schema.Boolean,
  deciding: Schema.optional(Schema.Boolean)
})

const Relayed = Schema.Union(
  Schema.TaggedStruct("Event", { event: WorkerEvent }),
  Schema.TaggedStruct("Command", { command: WorkerCommand }),
  Schema.TaggedStruct("Warning", { message: Schema.String }),
  Schema.TaggedStruct("Results", { ranks: Ranks, values: Schema.Array(Schema.Unknown) }),
  Schema.TaggedStruct("Decided", { verdict: Verdict })
)
export type Relayed = typeof Relayed.Type

const toJson = Schema.encodeSync(Relayed)
const fromJson = Schema.decodeUnknown(Schema.Union(Beat, ...Relayed.members))

const carried = (relayed: Relayed | typeof Beat.Type) => {
  if (relayed._tag === "Event" && relayed.event._tag === "Said") return relayed.event.message
  return relayed._tag === "Command" && relayed.command._tag === "Send" ? relayed.command.message : undefined
}

const carrying = <R extends Relayed | typeof Beat.Type>(relayed: R, bytes: Uint8Array): R => {
  const message = { ...carried(relayed), bytes }
  if (relayed._tag === "Event") return { ...relayed, event: { ...relayed.event, message } }
  return relayed._tag === "Command" ? { ...relayed, command: { ...relayed.command, message } } : relayed
}

/** A chunk's bytes move to the top of the frame, where the link carries them raw. */
const encode = (relayed: Relayed) => {
  const message = carried(relayed)
  if (message === undefined || !("bytes" in message)) return toJson(relayed)
  return { ...toJson(carrying(relayed, new Uint8Array())), bytes: message.bytes }
}

const decode = (frame: unknown) => {
  const bytes = Predicate.hasProperty(frame, "bytes") ? frame.bytes : undefined
  return bytes instanceof Uint8Array ? Effect.map(fromJson(frame), (bare) => carrying(bare, bytes)) : fromJson(frame)
}

interface Loss {
  /** A closed link proves that the node has stopped. A silent one does not. */
  readonly closed: boolean
  readonly reason: string
}

export interface Peer {
  readonly member: Member
  /** Messages are queued until there is a link. */
  readonly send: (message: Relayed) => void
  /** As `send`, for a frame that `sendToAll` has made. */
  readonly sendShared: (frame: object) => void
  /** Tells the other end, with the next heartbeat, that only the verdict is left to do. */
  readonly sayDeciding: () => void
  /** Waits until the other end has said so. */
  readonly deciding: Effect.Effect<void>
  /** Carries the messages until the link closes. */
  readonly attach: (link: Link) => Effect.Effect<void>
  readonly isAttached: () => boolean
  /** Waits for the loss. The node is lost for good, even if it is heard from again. */
  readonly lost: Effect.Effect<Loss>
  readonly loss: () => Loss | undefined
  readonly lose: (loss: Loss) => void
  /** Whether the other end may have given this node up. */
  readonly hasLapsed: () => boolean
  /** Whether the other end knows that this node may have given it up. */
  readonly hasLapsedThere: () => boolean
  /** Returns once the other end has answered a heartbeat sent after this began. */
  readonly confirm: Effect.Effect<void>
  readonly close: () => void
}

/** A verdict grows with the number of ranks, so it is encoded once. */
export const sendToAll = (
  peers: ReadonlyArray<Peer>,
  message: Exclude<Relayed, { _tag: "Event" | "Command" }>
): void => {
  const frame = toJson(message)
  for (const peer of peers) peer.sendShared(frame)
}

interface PeerOptions {
  readonly receive: (message: Relayed) => Effect.Effect<unknown>
  /** The reason for the loss if no link is ever attached. */
  readonly whyNoLink: () => string
  /** Sends what must arrive before the other end's `confirm` returns. */
  readonly beforeAnswer?: () => void
}

/** One end of a link. */
export const makePeer = (
  { clock, timing }: StoreSession,
  member: Member,
  { beforeAnswer, receive, whyNoLink }: PeerOptions
): Effect.Effect<Peer, never, Scope.Scope> =>
  Effect.gen(function* () {
    const lost = yield* Deferred.make<Loss>()
    const decidingThere = yield* Effect.makeLatch()
    const began = clock.now()
    const confirmedAt = new WatchedValue(-1)
    const backlog: Array<unknown> = []
    let heardAt = began
    let echo = -1
    let link: Link | undefined
    let loss: Loss | undefined
    let closed = false
    let deciding: true | undefined

    const post = (frame: unknown) => void (link === undefined ? backlog.push(frame) : link.send(frame))
    const beat = (answer: boolean): typeof Beat.Type => ({ _tag: "Beat", sent: clock.now(), echo, answer, deciding })
    const lose = (how: Loss) => {
      loss ??= how
      Deferred.unsafeDone(lost, Effect.succeed(loss))
    }
    const close = () => {
      closed = true
      link?.close()
    }

    const hear = (message: Relayed | typeof Beat.Type) => {
      heardAt = clock.now()
      if (message._tag !== "Beat") return receive(message)
      echo = message.sent
      if (message.deciding) decidingThere.unsafeOpen()
      if (message.answer) {
        beforeAnswer?.()
        post(beat(false))
      }
      return Effect.sync(() => confirmedAt.set(message.echo))
    }

    const silence = () =>
      link === undefined
        ? whyNoLink()
        : `nothing was heard from it for ${formatDuration(timing.lost)} (see --node-timeout)`
    yield* Effect.addFinalizer(() => Effect.sync(close))
    yield* clock
      .reach(() => heardAt + timing.lost)
      .pipe(
        Effect.andThen(() => lose({ closed: false, reason: silence() })),
        Effect.forkScoped
      )

    const attach = (to: Link) =>
      Effect.suspend(() => {
        if (link !== undefined || closed) return Effect.sync(to.close)
        link = to
        for (const frame of backlog.splice(0)) to.send(frame)
        const beating = Effect.sync(() => post(beat(false))).pipe(
          Effect.zipRight(Effect.sleep(timing.beat)),
          Effect.forever
        )
        return drain(to.incoming, (frame) => Effect.flatMap(decode(frame), hear)).pipe(
          Effect.raceFirst(beating),
          Effect.match({
            onSuccess: () =>
              closed ? undefined : lose({ closed: true, reason: "its agent ended, or closed its connection" }),
            onFailure: () => lose({ closed: false, reason: "it sent a message that was not understood" })
          })
        )
      })

    return {
      member,
      attach,
      lost,
      lose,
      close,
      loss: () => loss,
      isAttached: () => link !== undefined,
      send: (message) => post(encode(message)),
      sendShared: (frame) => (link === undefined ? post(frame) : link.sendShared(frame)),
      sayDeciding: () => {
        deciding = true
      },
      deciding: decidingThere.await,
      hasLapsed: () => loss !== undefined || clock.now() - Math.max(began, confirmedAt.value) >= timing.lapse,
      hasLapsedThere: () => clock.now() - heardAt >= timing.lapsedThere,
      confirm: Effect.suspend(() => {
        const question = beat(true)
        post(question)
        return Effect.asVoid(confirmedAt.until((at) => at >= question.sent))
      })
    }
  })
