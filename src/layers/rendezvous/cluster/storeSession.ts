import * as Deferred from "effect/Deferred"
import * as Effect from "effect/Effect"
import * as Option from "effect/Option"
import type * as Scope from "effect/Scope"
import * as Stream from "effect/Stream"
import { type Change, type Entry, StoreError } from "../store/Store.js"
import { smallerRecords } from "./abridge.js"
import { type Admission, type Agent, register, registrationKey } from "./admission.js"
import { type Job, type Node, type Registration, stored } from "./records.js"
import { makeStoreWaits, type StoreWaits } from "./storeWaits.js"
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
export interface StoreSession extends Agent, Pick<StoreWaits, "failed" | "wasRefused" | "retrying"> {
  readonly timing: Timing
  readonly view: WatchedValue<View>
  /** The time on the job's clock, which all nodes share. See `Job.clock`. */
  readonly jobClock: () => number
  readonly lease: () => string
  /** Whether the lease is sure to last a little longer. */
  readonly isLeased: () => boolean
  readonly offer: (offer: Registration["offer"]) => void
  /** Marks the offer as used, so that registering again does not repeat it. Nothing is written. */
  readonly useOffer: () => void
  /**
   * Replaces the job's record if it is still the one in `seen`. Returns once this node sees a later record, whoever
   * wrote it.
   */
  readonly replace: (seen: View, job: Job) => Effect.Effect<void>
  /** Waits until this node sees a later record than that in `seen`. Call it only when there is sure to be one. */
  readonly catchUp: (seen: View) => Effect.Effect<void>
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

const repeats = (change: Change, revisions: ReadonlyMap<string, number>) =>
  change._tag === "Snapshot" &&
  change.entries.length === revisions.size &&
  change.entries.every(({ key, revision }) => revisions.get(key) === revision)

/**
 * Caches the last decoded record. It grows with the number of nodes, and all nodes in one process read the same text.
 */
let lastRead: { readonly text: string; readonly job: Job | undefined } | undefined
const readJob = (text: string) => {
  if (lastRead?.text !== text) lastRead = { text, job: Option.getOrUndefined(stored.job.decode(text)) }
  return lastRead.job
}

/** Each look at the registrations takes time in proportion to their number, and so does the pause between two. */
const nodesPerPauseMilli = 32

/**
 * A proxy can lose a watch and keep its connection, so a quiet watch is opened anew. That sends the whole record, so a large
 * job waits longer.
 */
const quietMillisPerNode = 100

const behind = new StoreError({ kind: "unavailable", reason: "its watch does not show what was written" })

export const openStoreSession = (agent: Agent, admission: Admission): Effect.Effect<StoreSession, never, Scope.Scope> =>
  Effect.gen(function* () {
    const { backend, clock, settings } = agent
    const { store } = backend
    const { keys, terms } = settings
    const { instance } = admission.job
    const timing = timingOf(terms.nodeTimeout)
    const view = new WatchedValue<View>({
      job: admission.job,
      revision: 0,
      seenAt: clock.now(),
      coordinator: undefined
    })
    const self = new WatchedValue(admission.self)
    let { lease, leasedAt } = admission
    let written = admission.self
    let lastProblem: StoreError | undefined
    let lastRefusal = 0
    const waits = yield* makeStoreWaits(agent, () => view.value.job.phase._tag === "Ended")
    const { deadline, failed, lose, pause, retrying } = waits

    /** Watches until the scope closes. It gives the effect that drops a watch that is open, for a new one. */
    const follow = Effect.fnUntraced(function* (prefix: string, onChange: (change: Change) => Effect.Effect<unknown>) {
      const isOpen = new WatchedValue(false)
      let problem: StoreError | undefined
      let heardAt = clock.now()
      let revisions: Map<string, number> | undefined
      const watch = Stream.runForEach(store.watch(prefix), (change) => {
        heardAt = clock.now()
        if (change._tag === "Snapshot") isOpen.set(true)
        // The coordinator counts the time for which nothing has changed.
        if (revisions !== undefined && repeats(change, revisions)) return Effect.void
        revisions ??= new Map()
        applyChange(revisions, change, ({ revision }) => [revision])
        return onChange(change)
      })
      const opened = isOpen.until((open) => open)
      const closed = isOpen.until((open) => !open)
      const onError = (error: StoreError) => {
        problem = error
        isOpen.set(false)
        return pause(error)
      }
      const quiet = clock
        .reach(() => heardAt + Math.max(terms.storeTimeout, view.value.job.members.length * quietMillisPerNode))
        .pipe(Effect.map(() => isOpen.set(false)))
      yield* Effect.raceFirst(watch, Effect.zipRight(opened, Effect.raceFirst(closed, quiet))).pipe(
        Effect.catchAll(onError),
        Effect.forever,
        Effect.forkScoped
      )
      const overdue = deadline("been able to watch it", () => problem)
      yield* Effect.raceFirst(opened, overdue).pipe(Effect.zipRight(closed), Effect.forever, Effect.forkScoped)
      return Effect.sync(() => isOpen.set(false))
    })

    const entries = new Map<string, Entry>()
    const watchAgain = yield* follow(keys.watched, (change) => {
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
      Effect.catchTag("StoreError", (error) => {
        lastProblem = error
        return pause(error)
      }),
      Effect.forever,
      Effect.catchAll((error) => Deferred.fail(failed, error)),
      Effect.forkScoped
    )

    yield* clock
      .reach(() => leasedAt + terms.storeTimeout)
      .pipe(
        Effect.andThen(() => waits.giveUp("reached it", lastProblem)),
        Effect.forkScoped
      )

    const movedOn = ({ revision }: View) => Effect.asVoid(view.until((later) => later.revision !== revision))

    /** A watch can fall silent on a connection of its own, while other calls go through. */
    const insist = Effect.raceFirst(
      Effect.forever(Effect.delay(watchAgain, 2 * timing.renewal)),
      deadline("heard from it", () => behind)
    )

    const write = Effect.fnUntraced(function* (job: Job, ifRevision: number) {
      const put = (record: Job) =>
        store.put(keys.job, stored.job.encode(record), { ifRevision }).pipe(
          Effect.as(undefined),
          Effect.catchAll((error) => (error.kind === "tooLarge" ? Effect.succeed(error.reason) : Effect.fail(error))),
          (call) => retrying("been able to write to it", call)
        )
      const refusal = yield* put(job)
      if (refusal === undefined) return
      for (const smaller of smallerRecords(job, backend.endpoint, refusal)) {
        if ((yield* put(smaller)) === undefined) return
      }
      yield* lose(refusal)
    })

    /** The leader may be the coordinator too, and then sees each refusal twice. */
    const noteRefusal = (change: Change) => {
      if (change._tag !== "Put" || change.entry.revision <= lastRefusal) return Effect.void
      const refusal = Option.getOrUndefined(stored.refusal.decode(change.entry.value))
      if (refusal === undefined) return Effect.void
      lastRefusal = change.entry.revision
      return settings.onRefusal(refusal.refused, refusal.reason)
    }

    return {
      ...agent,
      timing,
      view,
      failed,
      retrying,
      wasRefused: waits.wasRefused,
      jobClock: () => view.value.job.clock + Math.round(clock.now() - view.value.seenAt),
      lease: () => lease,
      isLeased: () => clock.now() - leasedAt < timing.lapse,
      offer: (offer) => self.set({ ...self.value, offer }),
      useOffer: () => self.set({ ...self.value, offer: "none" }),
      replace: (seen, job) =>
        // Before the first snapshot the revision is not known.
        seen.revision === 0
          ? movedOn(seen)
          : Effect.raceFirst(Effect.zipRight(write(job, seen.revision), insist), movedOn(seen)),
      catchUp: (seen) => Effect.raceFirst(insist, movedOn(seen)),
      watchNodes: Effect.gen(function* () {
        const nodes = new Map<string, Node>()
        const watched = new WatchedValue<ReadonlyMap<string, Node> | undefined>(undefined)
        const changed = yield* Effect.makeLatch()
        yield* follow(keys.nodes(instance), (change) => {
          applyChange(nodes, change, toNodes)
          return Effect.zipRight(changed.open, noteRefusal(change))
        })
        yield* Effect.gen(function* () {
          yield* Effect.zipRight(changed.await, changed.close)
          watched.set(nodes)
          if (nodes.size >= nodesPerPauseMilli) yield* Effect.sleep(Math.floor(nodes.size / nodesPerPauseMilli))
        }).pipe(Effect.forever, Effect.forkScoped)
        return watched
      })
    }
  })
