import * as Deferred from "effect/Deferred"
import * as Effect from "effect/Effect"
import * as Option from "effect/Option"
import type * as Scope from "effect/Scope"
import * as Stream from "effect/Stream"
import { type RendezvousRefusedError, StoreLostError } from "../../../errors/cluster.js"
import { formatDuration } from "../../../errors/format.js"
import type { Change, Entry, StoreError } from "../store/Store.js"
import { Cell } from "./cell.js"
import { type Admission, type Agent, keyOf, register } from "./entry.js"
import { type Job, type Node, type Registration, stored } from "./records.js"
import { type Timing, timingOf } from "./time.js"

/** What every node follows in the store. */
export interface View {
  readonly job: Job
  readonly revision: number
  /** When this node saw the record change. */
  readonly seenAt: number
  readonly steward: Entry | undefined
}

/** A node's standing in the store. Its effects outlast outages: race them with `failed`. */
export interface Session extends Agent {
  readonly timing: Timing
  readonly view: Cell<View>
  /** Fails once this node can no longer take part. */
  readonly failed: Effect.Effect<never, StoreLostError | RendezvousRefusedError>
  readonly jobClock: () => number
  readonly lease: () => string
  /** Whether the lease is sure to last a little longer. */
  readonly isLeased: () => boolean
  readonly offer: (offer: Registration["offer"]) => void
  /** Keeps a used offer out of any later registration. It costs no write. */
  readonly useOffer: () => void
  readonly persist: <A>(call: Effect.Effect<A, StoreError>) => Effect.Effect<A>
  /** Tries to replace the record that `seen` has, and returns once this node has seen a later one, its own or not. */
  readonly replace: (seen: View, job: Job) => Effect.Effect<void>
  /** Follows the registrations until the scope closes. They are undefined until they are first known. */
  readonly watchNodes: Effect.Effect<Cell<ReadonlyMap<string, Node> | undefined>, never, Scope.Scope>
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

/** The latest record is kept, since all the nodes of a process read the same text, which grows with their number. */
let lastRead: { readonly text: string; readonly job: Job | undefined } | undefined
const readJob = (text: string) => {
  if (lastRead?.text !== text) lastRead = { text, job: Option.getOrUndefined(stored.job.decode(text)) }
  return lastRead.job
}

export const openSession = (agent: Agent, admission: Admission): Effect.Effect<Session, never, Scope.Scope> =>
  Effect.gen(function* () {
    const { backend, clock, settings } = agent
    const { store } = backend
    const { keys, terms } = settings
    const { instance } = admission.job
    const timing = timingOf(terms.nodeTimeout)
    const failed = yield* Deferred.make<never, StoreLostError | RendezvousRefusedError>()
    const view = new Cell<View>({ job: admission.job, revision: 0, seenAt: clock.now(), steward: undefined })
    const self = new Cell(admission.self)
    let { lease, leasedAt } = admission
    let written = admission.self
    let obstacle: string | undefined

    // A job that has ended needs its store no more.
    const lose = (reason: string) =>
      Effect.when(
        Deferred.fail(failed, new StoreLostError({ ranks: [], endpoint: backend.endpoint, reason })),
        () => view.value.job.phase._tag !== "Ended"
      )

    const pause = ({ kind, reason }: StoreError) => {
      obstacle = reason
      const sleep = Effect.sleep(timing.retry)
      return kind === "gone" ? Effect.zipRight(lose(`its agent has ended. ${backend.adviceOnLoss}`), sleep) : sleep
    }
    const persist: Session["persist"] = (call) =>
      Effect.catchAll(call, (error) => Effect.zipRight(pause(error), persist(call)))

    const follow = (prefix: string, onChange: (change: Change) => Effect.Effect<unknown>) =>
      Effect.forkScoped(Effect.forever(persist(Stream.runForEach(store.watch(prefix), onChange))))

    const entries = new Map<string, Entry>()
    yield* follow(keys.watched, (change) => {
      const before = view.value
      if (before.job.phase._tag === "Ended") return Effect.void
      applyChange(entries, change, (entry) => [entry])
      const [record, steward] = [entries.get(keys.job), entries.get(keys.steward(instance))]
      if (record?.revision === before.revision) return Effect.sync(() => view.set({ ...before, steward }))
      const job = record && readJob(record.value)
      if (record === undefined || job?.instance !== instance) {
        return lose(
          `it no longer holds this job, which has ended without this node or was erased. ${backend.adviceOnLoss}`
        )
      }
      return Effect.sync(() => view.set({ job, revision: record.revision, seenAt: clock.now(), steward }))
    })

    const keepRegistered = Effect.gen(function* () {
      const [wanted, changed, asked] = [self.value, self.changed(), clock.now()]
      const mustWrite = wanted !== written && wanted.offer !== "none"
      const held = yield* mustWrite
        ? store.put(keyOf(settings, instance, wanted), stored.registration.encode(wanted), { lease })
        : store.renew(lease)
      if (!held) ({ lease, leasedAt } = yield* register(agent, instance, wanted))
      else if (!mustWrite) leasedAt = asked
      written = wanted
      obstacle = undefined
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
      `this node has not reached it for ${formatDuration(terms.storeTimeout)} (${obstacle ?? "it does not answer"}). ${backend.adviceOnLoss}`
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
      persist,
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
                persist(store.put(keys.job, stored.job.encode(job), { ifRevision: revision })),
                Effect.never
              ),
          Effect.asVoid(view.until((later) => later.revision !== revision))
        ),
      watchNodes: Effect.gen(function* () {
        const nodes = new Map<string, Node>()
        const cell = new Cell<ReadonlyMap<string, Node> | undefined>(undefined)
        yield* follow(keys.nodes(instance), (change) =>
          Effect.sync(() => {
            applyChange(nodes, change, toNodes)
            cell.set(nodes)
          })
        )
        return cell
      })
    }
  })
