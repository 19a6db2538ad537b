import * as Effect from "effect/Effect"
import * as Stream from "effect/Stream"
import { type RemoteStore, StoreError } from "../../../src/layers/rendezvous/store/Store.js"
import { isStoreFault, type NodeScenario, type StoreFault } from "./scenario.js"

/** One node's client of a store with the scenario's faults. `onRefusal` hears the key of each write that is refused. */
export const faultyStore = (
  store: RemoteStore,
  { faults: all, largestRequest = Number.POSITIVE_INFINITY }: NodeScenario,
  now: () => number,
  onRefusal: (key: string) => Effect.Effect<void>
): RemoteStore => {
  const faults = all.filter(isStoreFault)
  const active = <Tag extends StoreFault["_tag"]>(...tags: ReadonlyArray<Tag>) =>
    faults.find(
      (fault): fault is StoreFault & { _tag: Tag } =>
        tags.some((tag) => tag === fault._tag) && fault.at <= now() && now() < fault.at + fault.lasts
    )
  const lag = Effect.suspend(() => {
    const slow = active("SlowStore")
    return slow === undefined ? Effect.void : Effect.sleep(Math.min(slow.delay, slow.at + slow.lasts - now()))
  })
  const late = <A>(call: Effect.Effect<A, StoreError>) => lag.pipe(Effect.zipRight(call), Effect.zipLeft(lag))

  const write = <A>(key: string, call: Effect.Effect<A, StoreError>) =>
    Effect.gen(function* () {
      const stuck = active("StuckWrites")
      if (stuck !== undefined) yield* Effect.sleep(stuck.at + stuck.lasts - now())
      const refusing = active("FullStore", "ReadOnlyStore")
      if (refusing === undefined) return yield* late(call)
      // As in etcd, the write that fills the store is applied, and fails all the same.
      if (refusing._tag === "FullStore" && now() - refusing.at < 100) yield* call
      yield* onRefusal(key)
      return yield* new StoreError({ kind: "readOnly", reason: "it takes no writes" })
    })

  /** A watch that is open when the fault comes is cancelled, as by a compaction, or never heard of again. */
  const watch: RemoteStore["watch"] = (prefix) =>
    Stream.suspend(() => {
      const [next] = faults
        .filter(({ _tag, at }) => (_tag === "Compaction" || _tag === "SilentWatches") && at > now())
        .sort((a, b) => a.at - b.at)
      const changes = Stream.tap(store.watch(prefix), () => lag)
      if (next === undefined) return changes
      const rest =
        next._tag === "Compaction"
          ? Stream.fail(new StoreError({ kind: "unavailable", reason: "its history was compacted" }))
          : Stream.never
      return Stream.concat(Stream.interruptWhen(changes, Effect.sleep(next.at - now())), rest)
    })

  if (faults.length === 0 && !Number.isFinite(largestRequest)) return store
  return {
    route: store.route,
    watch,
    grant: (ttl) => write("a lease", store.grant(ttl)),
    renew: (lease) => late(store.renew(lease)),
    revoke: (lease) =>
      Effect.suspend(() =>
        active("ReadOnlyStore", "StuckWrites") ? write("a revocation", store.revoke(lease)) : late(store.revoke(lease))
      ),
    put: (key, value, conditions) =>
      value.length > largestRequest
        ? new StoreError({ kind: "tooLarge", reason: "the request is too large" })
        : write(key, store.put(key, value, conditions)),
    get: (key) => late(store.get(key)),
    list: (prefix) => late(store.list(prefix))
  }
}
