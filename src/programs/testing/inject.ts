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

/** With none of these, the fault strikes as the rank starts. With several, at whichever comes first. */
export interface When extends Target {
  /** This long after the rank starts. */
  readonly after?: Duration.DurationInput | undefined
  /** Just before the rank joins its nth collective of the attempt, counting from 1. */
  readonly beforeCollective?: number | undefined
  /** In the rank's nth save of the attempt, with its files written but not yet handed over. */
  readonly duringSave?: number | undefined
  /** As the rank is being stopped. */
  readonly inTeardown?: boolean | undefined
}

type Sudden =
  | (When & { readonly _tag: "Crash" | "Hang" | "Freeze" | "StuckStream" })
  | (When & { readonly _tag: "Fail"; readonly error: unknown })

export type Fault =
  Sudden | (Target & { readonly _tag: "SlowStart" | "SlowStop"; readonly delay: Duration.DurationInput })

const killed: RankExit = { code: null, signal: "SIGKILL" }

const isTimeless = ({ after, beforeCollective, duringSave, inTeardown }: When) =>
  after === undefined && beforeCollective === undefined && duringSave === undefined && !inTeardown

/** What a rank that makes no progress still says. */
const signsOfLife: ReadonlySet<WorkerMessage["_tag"]> = new Set(["Hello", "Ready", "Alive", "Stack"] as const)

/** Stands between each rank and its supervisor, and makes its faults happen. `onStrike` hears of each as it does. */
export const inject =
  (all: ReadonlyArray<Fault>, onStrike: (fault: Fault, attempt: number) => void): AroundRank["Type"] =>
  (session, run) =>
    Effect.gen(function* () {
      const own = all.filter(
        ({ attempt = 0, rank }) => rank === session.rank && (attempt === "every" || attempt === session.attempt)
      )
      if (own.length === 0) return yield* run(session)

      const armed = new Set(own.flatMap((fault) => ("delay" in fault ? [] : [fault])))
      const struck = new Set<Fault["_tag"]>()
      const death = yield* Deferred.make<RankExit>()
      const failure = yield* Deferred.make<never, unknown>()
      let collectives = 0
      let saves = 0

      const strike = (due: (fault: Sudden) => boolean) => {
        for (const fault of armed) {
          if (!due(fault)) continue
          armed.delete(fault)
          struck.add(fault._tag)
          onStrike(fault, session.attempt)
          if (fault._tag === "Crash") Deferred.unsafeDone(death, Exit.succeed(killed))
          if (fault._tag === "Fail") Deferred.unsafeDone(failure, Exit.fail(fault.error))
        }
      }
      const delay = (tag: "SlowStart" | "SlowStop") =>
        Effect.forEach(own, (fault) => {
          if (fault._tag !== tag || !("delay" in fault)) return Effect.void
          onStrike(fault, session.attempt)
          return Effect.sleep(fault.delay)
        })
      // A rank that freezes as it starts has started: `slowStart` is the fault for one that has not.
      const isGreeting = (tag: WorkerMessage["_tag"]) =>
        tag === "Hello" || (tag === "Ready" && session.readiness === "auto")
      const isMuted = ({ _tag }: WorkerMessage) =>
        struck.has("Crash") ||
        (struck.has("Freeze") && !isGreeting(_tag)) ||
        (struck.has("Hang") && !signsOfLife.has(_tag)) ||
        (struck.has("Fail") && (_tag === "Join" || _tag === "EndSave"))
      const send = (message: WorkerMessage) =>
        Effect.suspend(() => {
          if (message._tag === "Join") collectives++
          strike(({ beforeCollective }) => beforeCollective === collectives)
          if (message._tag === "BeginSave") saves++
          if (message._tag === "EndSave") strike(({ duringSave }) => duringSave === saves)
          return isMuted(message) ? Effect.void : session.link.send(message)
        })

      // A worker that is told to stop can still fail, in a finalizer.
      const failInTeardown = Effect.suspend(() => {
        strike(({ inTeardown }) => inTeardown === true)
        return struck.has("Fail") ? Effect.orDie(failure) : Effect.void
      })
      const worker = session.worker.pipe(
        Effect.provideService(
          InsideDevice,
          Effect.suspend(() => (struck.has("StuckStream") ? Effect.never : Effect.void))
        ),
        Effect.raceFirst(failure),
        Effect.onInterrupt(() => failInTeardown)
      )
      const life = delay("SlowStart").pipe(
        Effect.zipRight(run({ ...session, worker, link: { ...session.link, send } })),
        Effect.tap(() => (struck.has("Hang") || struck.has("Freeze") ? Effect.never : Effect.void))
      )

      strike(isTimeless)
      const timers = yield* Effect.forEach(
        [...armed].filter(({ after }) => after !== undefined),
        (fault) =>
          Effect.fork(
            Effect.delay(
              Effect.sync(() => strike((other) => other === fault)),
              fault.after ?? 0
            )
          )
      )
      return yield* Effect.raceFirst(death, life).pipe(
        Effect.ensuring(Fiber.interruptAll(timers)),
        Effect.onInterrupt(() => delay("SlowStop"))
      )
    })
