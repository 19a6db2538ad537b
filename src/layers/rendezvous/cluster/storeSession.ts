import * as Deferred from "effect/Deferred"
import * as Effect from "effect/Effect"
import * as Option from "effect/Option"
import type * as Scope from "effect/Scope"
import * as Stream from "effect/Stream"
import { type RendezvousRefusedError, StoreLostError } from "../../../errors/cluster.js"
import { formatDuration } from "../../../errors/format.js"
import type { Change, Entry, StoreError } from "../store/Store.js"
import { type Admission, type Agent, register, registrationKey } from "./admission.js"
import { type Job, type Node, type Registration, stored } from "./records.js"
import { type Timing, timingOf } from "./timing.js"
import { WatchedValue } from "./watchedValue.js"

/** This node's latest copy of the keys that every node watches. */
export interface View {
  readonly job: Job
  readonly revision: number
  /** When this node saw the record change. */
  readonly seenAt: number
  readonly coordinator: Entry | undefined
}

/** Keeps a node registered and its `view` current. Its effects retry through outages, so race them with `failed`. */
export interface StoreSession extends Agent {
  readonly timing: Timing
  readonly view: WatchedValue<View>
  /** Fails once this node can no longer take part. */
  readonly failed: Effect.Effect<never, StoreLostError | RendezvousRefusedError>
  /** The time on the job's clock, which all nodes share. See `Job.clock`. */
  readonly jobClock: () => number
  readonly lease: () => string
  /** Whether the lease is sure to last a little longer. */
  readonly isLeased: () => boolean
  readonly offer: (offer: Registration["offer"]) => void
  /** Marks the offer as used, so that registering again does not repeat it. Nothing is written. */
  readonly useOffer: () => void
  /** Retries a call to the store until it succeeds. */
  readonly retrying: <A>(call: Effect.Effect<A, StoreError>) => Effect.Effect<A>
  /**
   * Replaces the job's record if it is still the one in `seen`. Returns once this node sees a later record, whoever
   * wrote it.
   */
  readonly replace: (seen: View, job: Job) => Effect.Effect<void>
  /** Follows the registrations until the scope closes. They are undefined until they are first known. */
  readonly watchNodes: Effect.Effect<WatchedValue<ReadonlyMap<string, Node> | undefined>, never, Scope.Scope>
}

export const toNodes = (entry: Entry): Array<Node> =>
  Option.toArray(stored.registration.decode(entry.value)).map((node) => ({ ...node, arrived: entry.created }))

const applyChange = <A>(map: Map<string, A>, change: Change, read: (entry: Entry) => ReadonlyArray<A>) => {
  if (change._tag === "Delete") return void map.delete(change.key)
  if (change._tag === "Snapshot") map.clear()
  for (const entry of change._tag === "Put" ? [change.entry] : change.entries) {
    for (const value of read(entry)) map.set(entry.key, value)
  }
}

/**
 * Caches the last decoded record. It grows with the number of nodes, and all nodes in one process read the same text.
 */
let lastRead: { readonly text: string; readonly job: Job | undefined } | undefined
const readJob = (text: string) => {
  if (lastRead?.text !== text) lastRead = { text, job: Option.getOrUndefined(stored.job.decode(text)) }
  return lastRead.job
}

export const openStoreSession = (agent: Agent, admission: Admission): Effect.Effect<StoreSession, never, Scope.Scope> =>
  Effect.gen(function* () {
    const { backend, clock, settings } = agent
    const { store } = backend
    const { keys, terms } = settings
    const { instance } = admission.job
    const timing = timingOf(terms.nodeTimeout)
    const failed = yield* Deferred.make<never, StoreLostError | RendezvousRefusedError>()
    const view = new WatchedValue<View>({
      job: admission.job,
      revision: 0,
      seenAt: clock.now(),
      coordinator: undefined
    })
    const self = new WatchedValue(admission.self)
    let { lease, leasedAt } = admission
    let written = admission.self
    let lastProblem: string | undefined

    // A job that has ended needs its store no more.
    const lose = (reason: string) =>
      Effect.when(
        Deferred.fail(failed, new StoreLostError({ ranks: [], endpoint: backend.endpoint, reason })),
        () => view.value.job.phase._tag !== "Ended"
      )

    const pause = ({ kind, reason }: StoreError) => {
      lastProblem = reason
      const sleep = Effect.sleep(timing.retry)
      return kind === "gone" ? Effect.zipRight(lose(`its agent has ended. ${backend.adviceOnLoss}`), sleep) : sleep
    }
    const retrying: StoreSession["retrying"] = (call) =>
      Effect.catchAll(call, (error) => Effect.zipRight(pause(error), retrying(call)))

    const follow = (prefix: string, onChange: (change: Change) => Effect.Effect<unknown>) =>
      Effect.forkScoped(Effect.forever(retrying(Stream.runForEach(store.watch(prefix), onChange))))

    const entries = new Map<string, Entry>()
    yield* follow(keys.watched, (change) => {
      const before = view.value
      if (before.job.phase._tag === "Ended") return Effect.void
      applyChange(entries, change, (entry) => [entry])
      const [record, coordinator] = [entries.get(keys.job), entries.get(keys.coordinator(instance))]
      if (record?.revision === before.revision) return Effect.sync(() => view.set({ ...before, coordinator }))
      const job = record && readJob(record.value)
      if (record === undefined || job?.instance !== instance) {
        return lose(
          `it no longer holds this job, which has ended without this node or was erased. ${backend.adviceOnLoss}`
        )
      }
      return Effect.sync(() => view.set({ job, revision: record.revision, seenAt: clock.now(), coordinator }))
    })

    const keepRegistered = Effect.gen(function* () {
      const [wanted, changed, asked] = [self.value, self.changed(), clock.now()]
      const mustWrite = wanted !== written && wanted.offer !== "none"
      const held = yield* mustWrite
        ? store.put(registrationKey(settings, instance, wanted), stored.registration.encode(wanted), { lease })
        : store.renew(lease)
      if (!held) ({ lease, leasedAt } = yield* register(agent, instance, wanted))
      else if (!mustWrite) leasedAt = asked
      written = wanted
      lastProblem = undefined
      yield* Effect.raceFirst(
        changed,
        clock.reach(() => leasedAt + timing.renewal)
      )
    })
    yield* keepRegistered.pipe(
      Effect.catchTag("StoreError", pause),
      Effect.forever,
      Effect.catchAll((error) => Deferred.fail(failed, error)),
      Effect.forkScoped
    )

    const outage = () =>
      `this node has not reached it for ${formatDuration(terms.storeTimeout)} (${lastProblem ?? "it does not answer"}). ${backend.adviceOnLoss}`
    yield* clock
      .reach(() => leasedAt + terms.storeTimeout)
      .pipe(
        Effect.andThen(() => lose(outage())),
        Effect.forkScoped
      )

    return {
      ...agent,
      timing,
      view,
      failed,
      retrying,
      jobClock: () => view.value.job.clock + Math.round(clock.now() - view.value.seenAt),
      lease: () => lease,
      isLeased: () => clock.now() - leasedAt < timing.lapse,
      offer: (offer) => self.set({ ...self.value, offer }),
      useOffer: () => self.set({ ...self.value, offer: "none" }),
      replace: ({ revision }, job) =>
        Effect.raceFirst(
          // Before the first snapshot the revision is not known.
          revision === 0
            ? Effect.never
            : Effect.zipRight(
                retrying(store.put(keys.job, stored.job.encode(job), { ifRevision: revision })),
                Effect.never
              ),
          Effect.asVoid(view.until((later) => later.revision !== revision))
        ),
      watchNodes: Effect.gen(function* () {
        const nodes = new Map<string, Node>()
        const watched = new WatchedValue<ReadonlyMap<string, Node> | undefined>(undefined)
        yield* follow(keys.nodes(instance), (change) =>
          Effect.sync(() => {
            applyChange(nodes, change, toNodes)
            watched.set(nodes)
          })
        )
        return watched
      })
    }
  })
