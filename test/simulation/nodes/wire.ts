import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as FiberSet from "effect/FiberSet"
import * as Mailbox from "effect/Mailbox"
import * as Random from "effect/Random"
import type * as Scope from "effect/Scope"
import { WatchedValue } from "../../../src/layers/rendezvous/cluster/watchedValue.js"
import { drain, type Link, LinkError, type Network } from "../../../src/layers/rendezvous/network/Network.js"

/** Whether the way from one host to another is blocked. */
export type Barrier = (from: string, to: string) => boolean

/** A network in memory that behaves as TCP does: late but in order, and what a partition holds up arrives after it. */
export interface Wire {
  readonly networkOf: (host: string) => Network
  /** Blocks the traffic until the scope closes. */
  readonly block: (barrier: Barrier) => Effect.Effect<void, never, Scope.Scope>
  /** The host sends nothing more. Its links are closed towards the hosts that `closes` picks, and silent towards others. */
  readonly kill: (host: string, closes: (to: string) => boolean) => void
}

const hangUp = Symbol("hang up")
const connectMillis = 5000

export const makeWire = (
  maxDelay: number,
  count: (from: string, to: string) => void
): Effect.Effect<Wire, never, Scope.Scope> =>
  Effect.gen(function* () {
    const now = (yield* Effect.clock).unsafeCurrentTimeMillis
    const carry = yield* FiberSet.runtime(yield* FiberSet.make<void, never>())<never>()
    const barriers = new WatchedValue<ReadonlyArray<Barrier>>([])
    const listeners = new Map<string, { readonly secret: string; readonly links: Mailbox.Mailbox<Link> }>()
    const dead = new Set<string>()
    const lanes = new Map<string, Array<{ readonly to: string; readonly end: () => void }>>()
    let lastPort = 30_000

    const passage = (from: string, to: string, sentAt: number) =>
      Random.nextIntBetween(0, maxDelay + 1).pipe(
        Effect.flatMap((delay) => (sentAt + delay > now() ? Effect.sleep(sentAt + delay - now()) : Effect.void)),
        Effect.zipRight(barriers.until((all) => from === to || !all.some((blocks) => blocks(from, to))))
      )

    /** One direction of a link. */
    const lane = Effect.fnUntraced(function* (from: string, to: string) {
      const [queue, incoming] = [yield* Mailbox.make<readonly [unknown, number]>(), yield* Mailbox.make<unknown>()]
      const end = () => void (queue.unsafeOffer([hangUp, now()]) && queue.unsafeDone(Exit.void))
      lanes.set(from, lanes.get(from) ?? [])
      lanes.get(from)?.push({ to, end })
      carry(
        drain(queue, ([frame, sentAt]) =>
          Effect.zipRight(passage(from, to, sentAt), frame === hangUp ? incoming.end : incoming.offer(frame))
        )
      )
      const send = (frame: unknown) => void (!dead.has(from) && queue.unsafeOffer([frame, now()]) && count(from, to))
      return { incoming, send, end: () => void (dead.has(from) || end()) }
    })
    type Lane = Effect.Effect.Success<ReturnType<typeof lane>>

    const linkOf = (local: string, remote: string, out: Lane, back: Lane): Link => ({
      route: { local, remote },
      send: out.send,
      sendShared: out.send,
      incoming: back.incoming,
      close: () => {
        out.end()
        back.incoming.unsafeDone(Exit.void)
      }
    })

    const networkOf = (host: string): Network => ({
      freePort: Effect.sync(() => ++lastPort),
      listen: Effect.fnUntraced(function* (wanted, secret) {
        const port = wanted || ++lastPort
        const links = yield* Mailbox.make<Link>()
        listeners.set(`${host}:${port}`, { secret, links })
        yield* Effect.addFinalizer(() => Effect.sync(() => listeners.delete(`${host}:${port}`)))
        return { port, links }
      }),
      dial: Effect.fnUntraced(function* ({ host: to, port }, secret) {
        yield* Effect.timeoutFail(
          Effect.andThen(passage(host, to, now()), () => passage(to, host, now())),
          {
            duration: connectMillis,
            onTimeout: () => new LinkError({ kind: "unreachable", reason: "it does not answer" })
          }
        )
        const listener = dead.has(to) || dead.has(host) ? undefined : listeners.get(`${to}:${port}`)
        if (listener === undefined) return yield* new LinkError({ kind: "refused", reason: "nothing listens there" })
        if (listener.secret !== secret) return yield* new LinkError({ kind: "denied", reason: "its secret differs" })
        const [out, back] = [yield* lane(host, to), yield* lane(to, host)]
        const link = linkOf(host, to, out, back)
        yield* Effect.addFinalizer(() => Effect.sync(link.close))
        yield* listener.links.offer(linkOf(to, host, back, out))
        return link
      })
    })

    return {
      networkOf,
      block: (barrier) =>
        Effect.acquireRelease(
          Effect.sync(() => barriers.set([...barriers.value, barrier])),
          () => Effect.sync(() => barriers.set(barriers.value.filter((other) => other !== barrier)))
        ),
      kill: (host, closes) => {
        for (const { end, to } of dead.has(host) ? [] : (lanes.get(host) ?? [])) if (closes(to)) end()
        dead.add(host)
      }
    }
  })
