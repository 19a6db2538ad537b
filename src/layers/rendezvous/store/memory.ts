import * as Effect from "effect/Effect"
import * as FiberMap from "effect/FiberMap"
import * as Mailbox from "effect/Mailbox"
import type * as Scope from "effect/Scope"
import * as Stream from "effect/Stream"
import { makeNodeClock } from "../../platform/nodeClock.js"
import type { Change, Entry, Store } from "./Store.js"

interface Lease {
  readonly ttl: number
  readonly keys: Set<string>
  renewedAt: number
}

/** A store in this process. Its leases run on a node's clock with this `tick`, so a suspension ends none of them. */
export const makeMemoryStore = Effect.fnUntraced(function* (tick: number): Effect.fn.Return<Store, never, Scope.Scope> {
  const { now, reach } = yield* makeNodeClock(tick)
  const entries = new Map<string, { readonly entry: Entry; readonly lease: Lease | undefined }>()
  const leases = new Map<string, Lease>()
  const timers = yield* FiberMap.make<string, void, never>()
  const watchers = new Map<string, Set<Mailbox.Mailbox<Change>>>()
  let revision = 0
  let granted = 0

  const publish = (key: string, change: Change) => {
    for (const [prefix, mailboxes] of watchers) {
      if (key.startsWith(prefix)) for (const mailbox of mailboxes) mailbox.unsafeOffer(change)
    }
  }

  const list = (prefix: string) =>
    [...entries.values()].flatMap(({ entry }) => (entry.key.startsWith(prefix) ? [entry] : []))

  const end = (id: string) => {
    for (const key of leases.get(id)?.keys ?? []) {
      entries.delete(key)
      publish(key, { _tag: "Delete", key })
    }
    leases.delete(id)
  }

  const expire = (id: string, lease: Lease) =>
    Effect.andThen(
      reach(() => lease.renewedAt + lease.ttl),
      () => end(id)
    )

  const subscribe = (prefix: string, mailbox: Mailbox.Mailbox<Change>) =>
    Effect.acquireRelease(
      Effect.sync(() => {
        mailbox.unsafeOffer({ _tag: "Snapshot", entries: list(prefix) })
        const mailboxes = watchers.get(prefix) ?? new Set()
        watchers.set(prefix, mailboxes.add(mailbox))
        return mailboxes
      }),
      (mailboxes) => Effect.sync(() => mailboxes.delete(mailbox) && mailboxes.size === 0 && watchers.delete(prefix))
    )

  return {
    grant: (ttl) =>
      Effect.suspend(() => {
        const id = `${++granted}`
        const lease: Lease = { ttl, keys: new Set(), renewedAt: now() }
        leases.set(id, lease)
        return Effect.as(FiberMap.run(timers, id, Effect.interruptible(expire(id, lease))), id)
      }),
    renew: (id) =>
      Effect.sync(() => {
        const lease = leases.get(id)
        if (lease !== undefined) lease.renewedAt = now()
        return lease !== undefined
      }),
    revoke: (id) =>
      Effect.zipRight(
        Effect.sync(() => end(id)),
        FiberMap.remove(timers, id)
      ),
    put: (key, value, conditions = {}) =>
      Effect.sync(() => {
        const old = entries.get(key)
        const lease = conditions.lease === undefined ? undefined : leases.get(conditions.lease)
        if (conditions.lease !== undefined && lease === undefined) return false
        if (conditions.ifRevision !== undefined && conditions.ifRevision !== (old?.entry.revision ?? 0)) return false
        const entry = { key, value, revision: ++revision, created: old?.entry.created ?? revision }
        old?.lease?.keys.delete(key)
        lease?.keys.add(key)
        entries.set(key, { entry, lease })
        publish(key, { _tag: "Put", entry })
        return true
      }),
    get: (key) => Effect.sync(() => entries.get(key)?.entry),
    list: (prefix) => Effect.sync(() => list(prefix)),
    watch: (prefix) =>
      Mailbox.make<Change>().pipe(
        Effect.tap((mailbox) => subscribe(prefix, mailbox)),
        Effect.map(Mailbox.toStream),
        Stream.unwrapScoped
      )
  }
})
