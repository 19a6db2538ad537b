import * as Deferred from "effect/Deferred"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as FiberSet from "effect/FiberSet"
import type * as Scope from "effect/Scope"
import type { JobError } from "../../../errors/job.js"
import { traitsOf } from "../../../errors/traits.js"
import type { Attempt, Outcome, SharedStack } from "../../../services/Attempt.js"
import type { JobEvent } from "../../../services/Journal.js"
import type { Settings } from "../../../services/Settings.js"
import type { StopRequested, WorkerEvent, Workers } from "../../../services/WorkerGroup.js"
import { excuseLeavers } from "../rules/checkpoints/stoppedRanks.js"
import { makeAlarms } from "./alarms.js"
import { makeInspections } from "./inspections.js"
import { initialRanks, living, rankNumbers, shareStacks, track } from "./ranks.js"
import { recordEvents } from "./recording.js"
import type { FailOptions, MakeRule, RankState, Rule, Watch } from "./rule.js"

export interface WatchOptions {
  readonly attempt: Attempt
  readonly workers: Workers
  readonly settings: Settings
  readonly rules: ReadonlyArray<MakeRule>
  readonly record: (event: JobEvent) => Effect.Effect<void>
}

/** A warm rank that died just after its first collective: the survivors' `Ready` may still be on its way. */
const readyLagMillis = 250

/** Feeds an attempt's events to the rules, until one of them ends it. */
export const watchAttempt = (options: WatchOptions): Effect.Effect<Outcome, never, Scope.Scope> =>
  Effect.gen(function* () {
    const { attempt, record, settings, workers } = options
    const outcome = yield* Deferred.make<Outcome>()
    const turn = Effect.unsafeMakeSemaphore(1).withPermits(1)
    // A defect in a rule must end the job, not leave it unwatched.
    const loudly = Effect.catchAllDefect((defect) => Effect.asVoid(Deferred.die(outcome, defect)))
    const inTurn = (effect: Effect.Effect<void>) => loudly(turn(effect))
    const alarms = yield* makeAlarms(inTurn)
    const asides = yield* FiberSet.make<void, never>()
    const inspections = makeInspections(workers, alarms)
    const ranks = initialRanks(attempt)
    const recordEvent = recordEvents(attempt, ranks, record)
    const rules: Array<Rule> = []
    let stopping: StopRequested["reason"] | undefined
    let decided = false

    const unlessDecided = (effect: () => Effect.Effect<void>) =>
      Effect.suspend(() => (decided ? Effect.void : effect()))

    const decide = (effect: () => Effect.Effect<void>) =>
      unlessDecided(() => {
        decided = true
        alarms.cancelAll()
        return effect()
      })

    const conclude = (first: Outcome) =>
      Effect.reduce(rules, first, (current, rule) => rule.conclude?.(current) ?? Effect.succeed(current)).pipe(
        Effect.flatMap((final) => Deferred.succeed(outcome, final)),
        Effect.asVoid
      )

    const concludeFailure = (
      error: JobError,
      { notes = [], retry }: FailOptions,
      stacks: ReadonlyArray<SharedStack>
    ) => {
      const blamed = new Set(error.ranks)
      const casualties = rankNumbers(ranks.filter((r) => r.started && r.exit?.code !== 0 && !blamed.has(r.rank)))
      const failed = (retry: "policy" | "never" | "free") =>
        conclude({ _tag: "Failed", error, casualties, retry, stacks, notes })
      const excused = () =>
        retry !== "never" &&
        traitsOf(error).node !== "lost" &&
        ranks.some((rank) => rank.started?.onTrial) &&
        !ranks.some((rank) => rank.ready)
      if (!excused()) return failed(retry ?? "policy")
      const settle = Effect.suspend(() => failed(excused() ? "free" : (retry ?? "policy")))
      return Effect.sync(() => alarms.set("trial", alarms.now() + readyLagMillis, settle))
    }

    const fail: Watch["fail"] = (error, failOptions = {}) =>
      decide(() => {
        if (stopping?._tag === "Interrupted") {
          const message = `while stopping, ${error.message}`
          const notice = record({ _tag: "Notice", level: "warning", topic: "stop", message, attempt: attempt.number })
          return Effect.zipRight(notice, conclude(stopping))
        }
        const { withStacks } = failOptions
        if (withStacks === undefined) return concludeFailure(error, failOptions, [])
        return inspections.ask(rankNumbers(living(ranks)), true, (seen) =>
          concludeFailure(withStacks(seen), failOptions, shareStacks(seen))
        )
      })

    const watch: Watch = {
      attempt,
      settings,
      ranks,
      record,
      fail,
      now: alarms.now,
      stopping: () => stopping,
      requestStop: (reason) => workers.events.offer({ _tag: "StopRequested", reason }),
      send: (to, message) => workers.command({ _tag: "Send", ranks: to, message }),
      alarm: (key, at, ring) => (decided ? undefined : alarms.set(key, at, ring)),
      cancel: alarms.cancel,
      aside: (work, then) =>
        Effect.flatMap(work, (result) => turn(unlessDecided(() => then(result)))).pipe(
          loudly,
          FiberSet.run(asides),
          Effect.asVoid
        ),
      inspect: (to, then) => unlessDecided(() => inspections.ask(to, false, (seen) => unlessDecided(() => then(seen)))),
      explain: (casualties) =>
        rules.reduce<ReturnType<Watch["explain"]>>((found, r) => found ?? r.explain?.(casualties), undefined),
      progressAt: (rank) =>
        rank.sections > 0
          ? alarms.now()
          : rules.reduce((latest, rule) => Math.max(latest, rule.progressAt?.(rank) ?? 0), rank.leftSectionAt),
      served: () => rules.flatMap((rule) => rule.served?.() ?? []),
      isBlocked: (rank) => rules.some((rule) => rule.isBlocked?.(rank)),
      savesOnStop: (reason) => rules.some((rule) => rule.savesOnStop?.(reason)),
      end: (ending) => decide(() => conclude(ending))
    }

    const excuse = excuseLeavers(watch)

    const handleAll = Effect.fnUntraced(function* (events: Iterable<WorkerEvent>) {
      for (const event of events) {
        const from = "rank" in event ? ranks[event.rank] : undefined
        if (from !== undefined) {
          track(from, event, alarms.now())
          const recording = recordEvent(event, from)
          if (recording !== undefined) yield* recording
        } else if ("rank" in event) continue
        if (event._tag === "Started" && event.pid !== undefined) alarms.watchForSuspension(suspensionTick(settings))
        if (event._tag === "StopRequested" && stopping?._tag !== "Interrupted") stopping = event.reason
        if (event._tag === "Inspected") yield* inspections.answer(event)
        const excusing = from === undefined || decided ? undefined : excuse(event, from)
        const heard = excusing === undefined ? event : yield* excusing
        if (heard === undefined) continue
        for (const rule of rules) {
          const handling = decided ? undefined : dispatch(rule, heard, from)
          if (handling !== undefined) yield* handling
        }
      }
    })

    for (const make of options.rules) rules.push(yield* make(watch))
    yield* workers.events.takeAll.pipe(
      Effect.flatMap(([events, done]) => Effect.zipRight(inTurn(handleAll(events)), done ? Effect.never : Effect.void)),
      (step) => Effect.whileLoop({ while: () => true, body: () => step, step: () => {} }),
      Effect.forkScoped
    )
    return yield* outcome
  })

/** A suspension is measured to within one tick, which must be well below every deadline. */
const suspensionTick = (settings: Settings): number => {
  const { collectiveTimeout, hangWarn, healthCheckTimeout, initTimeout, outputTimeout, progressTimeout } = settings
  const limits = [collectiveTimeout, hangWarn, healthCheckTimeout, initTimeout, outputTimeout, progressTimeout]
  return Math.max(50, Math.min(2000, ...limits.map((limit) => Duration.toMillis(limit) / 4)))
}

/** Looks a handler up by its value's own tag, which is what makes the two fit. */
const callHandler = <Values extends Record<string, unknown>, Tag extends keyof Values, Rest extends Array<unknown>>(
  handlers: { readonly [K in keyof Values]?: (value: Values[K], ...rest: Rest) => Effect.Effect<void> } | undefined,
  tag: Tag,
  value: Values[Tag],
  ...rest: Rest
) => handlers?.[tag]?.(value, ...rest)

type ByTag<Union extends { readonly _tag: string }> = { [Member in Union as Member["_tag"]]: Member }
type Said = Extract<WorkerEvent, { _tag: "Said" }>
type Messages = ByTag<Said["message"]>
type Events = ByTag<Exclude<WorkerEvent, Said>>

const dispatch = (rule: Rule, event: WorkerEvent, from: RankState | undefined): Effect.Effect<void> | undefined =>
  event._tag === "Said"
    ? from && callHandler<Messages, keyof Messages, [RankState]>(rule.said, event.message._tag, event.message, from)
    : callHandler<Events, keyof Events, []>(rule.on, event._tag, event)
