import * as Deferred from "effect/Deferred"
import type * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as Fiber from "effect/Fiber"
import { InsideDevice } from "../../layers/worker/device-stream/synchronizer.js"
import type { AroundRank, RankExit } from "../../layers/worker-group/fibers.js"
import type { WorkerMessage } from "../../services/Protocol.js"

export interface Target {
  readonly rank: number
  /** The first attempt, 0, by default. */
  readonly attempt?: number | "every" | undefined
}

/** When a fault happens. With none of these fields, as the rank starts. With several, at whichever comes first. */
export interface When extends Target {
  /** This long after the rank starts. */
  readonly after?: Duration.DurationInput | undefined
  /** Just before the rank joins its nth collective of the attempt, counting from 1. */
  readonly beforeCollective?: number | undefined
  /** In the rank's nth save of the attempt, after its files are written and before they are committed. */
  readonly duringSave?: number | undefined
  /** As the rank is being stopped. */
  readonly inTeardown?: boolean | undefined
}

type TriggeredFault =
  | (When & { readonly _tag: "Crash" | "Hang" | "Freeze" | "StuckStream" })
  | (When & { readonly _tag: "Fail"; readonly error: unknown })

export type Fault =
  TriggeredFault | (Target & { readonly _tag: "SlowStart" | "SlowStop"; readonly delay: Duration.DurationInput })

const killed: RankExit = { code: null, signal: "SIGKILL" }

const isImmediate = ({ after, beforeCollective, duringSave, inTeardown }: When) =>
  after === undefined && beforeCollective === undefined && duringSave === undefined && !inTeardown

/** The messages that a hung rank still sends. */
const sentWhileHung: ReadonlySet<WorkerMessage["_tag"]> = new Set(["Hello", "Ready", "Alive", "Stack"] as const)

/** Wraps each rank and its link to the supervisor, and makes its faults happen. `onFault` is called for each. */
export const inject =
  (all: ReadonlyArray<Fault>, onFault: (fault: Fault, attempt: number) => void): AroundRank["Type"] =>
  (session, run) =>
    Effect.gen(function* () {
      const own = all.filter(
        ({ attempt = 0, rank }) => rank === session.rank && (attempt === "every" || attempt === session.attempt)
      )
      if (own.length === 0) return yield* run(session)

      const armed = new Set(own.flatMap((fault) => ("delay" in fault ? [] : [fault])))
      const triggered = new Set<Fault["_tag"]>()
      const death = yield* Deferred.make<RankExit>()
      const failure = yield* Deferred.make<never, unknown>()
      let collectives = 0
      let saves = 0

      const trigger = (due: (fault: TriggeredFault) => boolean) => {
        for (const fault of armed) {
          if (!due(fault)) continue
          armed.delete(fault)
          triggered.add(fault._tag)
          onFault(fault, session.attempt)
          if (fault._tag === "Crash") Deferred.unsafeDone(death, Exit.succeed(killed))
          if (fault._tag === "Fail") Deferred.unsafeDone(failure, Exit.fail(fault.error))
        }
      }
      const delay = (tag: "SlowStart" | "SlowStop") =>
        Effect.forEach(own, (fault) => {
          if (fault._tag !== tag || !("delay" in fault)) return Effect.void
          onFault(fault, session.attempt)
          return Effect.sleep(fault.delay)
        })
      // A rank that freezes at its start still gets through the start-up messages. `slowStart` is for one that does
      // not.
      const isGreeting = (tag: WorkerMessage["_tag"]) =>
        tag === "Hello" || (tag === "Ready" && session.readiness === "auto")
      const isMuted = ({ _tag }: WorkerMessage) =>
        triggered.has("Crash") ||
        (triggered.has("Freeze") && !isGreeting(_tag)) ||
        (triggered.has("Hang") && !sentWhileHung.has(_tag)) ||
        (triggered.has("Fail") && (_tag === "Join" || _tag === "JoinChunk" || _tag === "EndSave"))
      const send = (message: WorkerMessage) =>
        Effect.suspend(() => {
          if (message._tag === "Join") collectives++
          trigger(({ beforeCollective }) => beforeCollective === collectives)
          if (message._tag === "BeginSave") saves++
          if (message._tag === "EndSave") trigger(({ duringSave }) => duringSave === saves)
          return isMuted(message) ? Effect.void : session.link.send(message)
        })

      // A worker that is told to stop can still fail, in a finalizer.
      const failInTeardown = Effect.suspend(() => {
        trigger(({ inTeardown }) => inTeardown === true)
        return triggered.has("Fail") ? Effect.orDie(failure) : Effect.void
      })
      const worker = session.worker.pipe(
        Effect.provideService(
          InsideDevice,
          Effect.suspend(() => (triggered.has("StuckStream") ? Effect.never : Effect.void))
        ),
        Effect.raceFirst(failure),
        Effect.onInterrupt(() => failInTeardown)
      )
      const life = delay("SlowStart").pipe(
        Effect.zipRight(run({ ...session, worker, link: { ...session.link, send } })),
        Effect.tap(() => (triggered.has("Hang") || triggered.has("Freeze") ? Effect.never : Effect.void))
      )

      trigger(isImmediate)
      const timers = yield* Effect.forEach(
        [...armed].filter(({ after }) => after !== undefined),
        (fault) =>
          Effect.fork(
            Effect.delay(
              Effect.sync(() => trigger((other) => other === fault)),
              fault.after ?? 0
            )
          )
      )
      return yield* Effect.raceFirst(death, life).pipe(
        Effect.ensuring(Fiber.interruptAll(timers)),
        Effect.onInterrupt(() => delay("SlowStop"))
      )
    })
