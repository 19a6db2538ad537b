import * as Effect from "effect/Effect"
import * as FiberSet from "effect/FiberSet"
import * as Mailbox from "effect/Mailbox"
import * as Schema from "effect/Schema"
import type * as Scope from "effect/Scope"
import type { Channel } from "../../../services/Rendezvous.js"
import { drain, type Link, type Listener } from "../network/Network.js"
import { Hello, type Peer } from "./peer.js"
import { WatchedValue } from "./watchedValue.js"

/** The latest round that this node has led, and the peers, by member id, to which incoming links are attached. */
export type ExpectedFollowers = WatchedValue<{ readonly round: number; readonly peers: ReadonlyMap<string, Peer> }>

/** The first frame of a link that belongs to no attempt. */
export const channelHello = { channel: true } as const

const decodeFirst = Schema.decodeUnknown(Schema.Union(Hello, Schema.Struct({ channel: Schema.Literal(true) })))

export interface Callers {
  readonly followers: ExpectedFollowers
  readonly channels: Mailbox.ReadonlyMailbox<Channel>
}

/** Accepts other nodes' links for as long as the job lasts. A follower's may come before this node knows that it leads. */
export const acceptCallers = (listener: Listener, nodeTimeout: number): Effect.Effect<Callers, never, Scope.Scope> =>
  Effect.gen(function* () {
    const followers: ExpectedFollowers = new WatchedValue({ round: 0, peers: new Map() })
    const channels = yield* Mailbox.make<Channel>()
    const links = yield* FiberSet.make<void, never>()

    /** Gives what serves the link. */
    const identify = Effect.fnUntraced(function* (link: Link) {
      const first = yield* Effect.flatMap(link.incoming.take, decodeFirst)
      if ("channel" in first) return Effect.zipRight(channels.offer(link), link.incoming.await)
      const open = yield* followers.until((now) => now.round >= first.round && now)
      return (open.round === first.round ? open.peers.get(first.id)?.attach(link) : undefined) ?? Effect.void
    })
    const receive = (link: Link) =>
      identify(link).pipe(
        Effect.timeout(2 * nodeTimeout),
        Effect.flatten,
        Effect.ignore,
        Effect.ensuring(Effect.sync(link.close))
      )
    yield* Effect.forkScoped(drain(listener.links, (link) => FiberSet.run(links, receive(link))))
    return { followers, channels }
  })
