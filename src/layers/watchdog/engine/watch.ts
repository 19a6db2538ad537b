import * as Deferred from "effect/Deferred"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Fiber from "effect/Fiber"
import * as FiberSet from "effect/FiberSet"
import type * as Scope from "effect/Scope"
import type { JobError } from "../../../errors/job.js"
import type { Attempt, Outcome, SharedStack } from "../../../services/Attempt.js"
import type { JobEvent } from "../../../services/Journal.js"
import type { Settings } from "../../../services/Settings.js"
import type { StopRequested, WorkerEvent, Workers } from "../../../services/WorkerGroup.js"
import { makeAlarms } from "./alarms.js"
import { makeDeadlines } from "./deadlines.js"
import { type OneForOne, takeOver, withFallen } from "./handover.js"
import { makeHoldUps } from "./holdUps.js"
import { makeInspections } from "./inspections.js"
import { learningTickOf, suspensionTickOf } from "./intervals.js"
import { living, type RankState, rankNumbers, shareStacks, track, trackPosition } from "./ranks.js"
import { recordEvents } from "./recording.js"
import type { FailOptions, MakeRule, Rule, Watch } from "./rule.js"

export interface WatchOptions {
  readonly attempt: Attempt
  readonly workers: Workers
  readonly settings: Settings
  readonly rules: ReadonlyArray<MakeRule>
  readonly record: (event: JobEvent) => Effect.Effect<void>
  readonly oneForOne?: OneForOne | undefined
}

/** Feeds an attempt's events to the rules, until one of them ends it. */
export const watchAttempt = (options: WatchOptions): Effect.Effect<Outcome, never, Scope.Scope> =>
  Effect.gen(function* () {
    const { attempt, oneForOne, record, settings, workers } = options
    const last = oneForOne?.last
    const outcome = yield* Deferred.make<Outcome>()
    const turn = Effect.unsafeMakeSemaphore(1).withPermits(1)
    // Otherwise a defect in a rule would leave the job running unwatched.
    const endJobOnDefect = Effect.catchAllDefect((defect) => Effect.asVoid(Deferred.die(outcome, defect)))
    const inTurn = (effect: Effect.Effect<void>) => endJobOnDefect(turn(effect))
    const alarms = yield* makeAlarms(inTurn, last?.now)
    const background = yield* FiberSet.make<void, never>()
    const holdUps = makeHoldUps(alarms.now)
    const inspections = makeInspections(workers, alarms)
    const { ranks, unheard: leftOver } = takeOver(attempt, last)
    const unheard: Array<WorkerEvent> = []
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

    const conclude = (first: Outcome) => {
      const finish = Effect.reduce(
        rules,
        first,
        (current, rule) => rule.conclude?.(current) ?? Effect.succeed(current)
      ).pipe(
        Effect.flatMap((final) => Deferred.succeed(outcome, oneForOne ? withFallen(final, ranks) : final)),
        Effect.asVoid
      )
      const delay = Math.max(0, ...rules.map((rule) => rule.concludeAfter?.(first) ?? 0))
      return delay === 0 ? finish : Effect.sync(() => alarms.set("conclude", alarms.now() + delay, finish))
    }

    const concludeFailure = (
      error: JobError,
      { notes = [], retry = "policy" }: FailOptions,
      stacks: ReadonlyArray<SharedStack>
    ) => {
      const blamed = new Set(error.ranks)
      const casualties = rankNumbers(ranks.filter((r) => r.started && r.exit?.code !== 0 && !blamed.has(r.rank)))
      return conclude({ _tag: "Failed", error, casualties, retry, stacks, notes })
    }

    const warn: Watch["warn"] = (topic, message, about) =>
      Effect.suspend(() => {
        for (const rule of rules) rule.warned?.(topic, message, about?.ranks ?? [])
        return record({ _tag: "Notice", level: "warning", topic, message, attempt: attempt.number, ...about })
      })

    /** The ranks that have failed while the job was stopping. Under one-for-one recovery, the others drain on. */
    const givenUp = new Set<number>()
    const isAnyLeft = () => living(ranks).some(({ rank }) => !givenUp.has(rank))

    const failWhileStopping = (error: JobError, stop: Outcome) => {
      const isNews = error.ranks.length === 0 || error.ranks.some((rank) => !givenUp.has(rank))
      for (const rank of error.ranks) givenUp.add(rank)
      const goesOn = oneForOne !== undefined && error.ranks.length > 0 && isAnyLeft()
      const warning = isNews ? warn("stop", `while stopping, ${error.message}`) : Effect.void
      return goesOn ? warning : decide(() => Effect.zipRight(warning, conclude(stop)))
    }

    const fail: Watch["fail"] = (error, failOptions = {}) =>
      unlessDecided(() =>
        stopping?._tag === "Interrupted" ? failWhileStopping(error, stopping) : failAttempt(error, failOptions)
      )

    const failAttempt = (error: JobError, failOptions: FailOptions) =>
      decide(() => {
        const { withStacks } = failOptions
        if (withStacks === undefined) return concludeFailure(error, failOptions, [])
        const doomed = living(ranks).filter(({ rank }) => !oneForOne || error.ranks.includes(rank))
        return inspections.ask(rankNumbers(doomed), true, (seen) =>
          concludeFailure(withStacks(seen), failOptions, shareStacks(seen))
        )
      })

    const alarm: Watch["alarm"] = (key, at, ring) => (decided ? undefined : alarms.set(key, at, ring))

    const watch: Watch = {
      ...makeDeadlines({ now: alarms.now, set: alarm }, settings.hangWarn, holdUps.since, learningTickOf(settings)),
      attempt,
      settings,
      ranks,
      oneForOne: oneForOne && { before: last?.outcome },
      record,
      warn,
      fail,
      alarm,
      now: alarms.now,
      elapsed: (since) => Duration.millis(Math.round(alarms.now() - since)),
      stopping: () => stopping,
      requestStop: (reason) => workers.events.offer({ _tag: "StopRequested", reason }),
      send: (to, message) => workers.command({ _tag: "Send", ranks: to, message }),
      cancel: alarms.cancel,
      background: (work, then) =>
        Effect.flatMap(work, (result) => turn(unlessDecided(() => then(result)))).pipe(
          endJobOnDefect,
          FiberSet.run(background),
          Effect.asVoid
        ),
      holdingUp: (work) =>
        Effect.acquireUseRelease(
          Effect.sync(() => holdUps.hold(work)),
          () => work,
          () => Effect.sync(() => holdUps.release(work))
        ),
      inspect: (to, then) => unlessDecided(() => inspections.ask(to, false, (seen) => unlessDecided(() => then(seen)))),
      explain: (casualties) =>
        rules.reduce<ReturnType<Watch["explain"]>>((found, r) => found ?? r.explain?.(casualties), undefined),
      progressAt: (rank) =>
        rank.sections > 0
          ? alarms.now()
          : rules.reduce((latest, rule) => Math.max(latest, rule.progressAt?.(rank) ?? 0), rank.leftSectionAt),
      limitFor: (setting, wait) =>
        setting === "auto"
          ? (rules.find((rule) => rule.learnedLimit)?.learnedLimit?.(wait()) ?? Duration.infinity)
          : setting,
      served: () => rules.flatMap((rule) => rule.served?.() ?? []),
      isBlocked: (rank) => rules.some((rule) => rule.isBlocked?.(rank)),
      savesOnStop: (reason) => rules.some((rule) => rule.savesOnStop?.(reason)),
      end: (ending) => decide(() => conclude(ending))
    }

    for (const make of options.rules) rules.push(yield* make(watch))
    const interceptors = rules.flatMap((rule) => rule.intercept ?? [])

    const handleAll = Effect.fnUntraced(function* (events: Iterable<WorkerEvent>) {
      for (const event of events) {
        if (oneForOne && decided && stopping === undefined && event._tag !== "Inspected") {
          unheard.push(event)
          continue
        }
        // No rank that stays is disturbed by a resize, so there is nothing to wait for.
        if (oneForOne && event._tag === "StopRequested" && event.reason._tag === "Resized") {
          // A failure that awaits its verdict ends the attempt soon enough.
          if (stopping === undefined && !ranks.some(({ failed }) => failed)) yield* watch.end(event.reason)
          continue
        }
        const from = "rank" in event ? ranks[event.rank] : undefined
        if (from !== undefined) {
          track(from, event, alarms.now())
          const recording = recordEvent(event, from)
          if (recording !== undefined) yield* recording
        } else if ("rank" in event) continue
        if (event._tag === "Started" && event.pid !== undefined) alarms.watchForSuspension(suspensionTickOf(settings))
        if (event._tag === "HeldUp" && event.held && from?.exit === undefined) holdUps.hold(from)
        else if (event._tag === "HeldUp" || event._tag === "Exited") holdUps.release(from)
        if (event._tag === "StopRequested" && stopping?._tag !== "Interrupted") stopping = event.reason
        if (event._tag === "Inspected") yield* inspections.answer(event)
        if (decided) continue
        let heard: WorkerEvent | undefined = event
        for (const intercept of interceptors) {
          const replacing: ReturnType<typeof intercept> = heard && from && intercept(heard, from)
          if (replacing !== undefined) heard = yield* replacing
        }
        if (heard === undefined) continue
        if (from && heard._tag === "Said" && heard.message._tag === "Position")
          trackPosition(from, heard.message, alarms.now())
        for (const rule of rules) {
          const handling = decided ? undefined : dispatch(rule, heard, from)
          if (handling !== undefined) yield* handling
        }
        if (event._tag === "Exited" && stopping && givenUp.size > 0 && !isAnyLeft()) yield* watch.end(stopping)
      }
    })

    if (ranks.some(({ started }) => started?.pid !== undefined)) alarms.watchForSuspension(suspensionTickOf(settings))
    if (last !== undefined && ranks.every(({ ready }) => ready))
      yield* record({ _tag: "AttemptReady", attempt: attempt.number })
    if (leftOver.length > 0) yield* inTurn(handleAll(leftOver))

    let open = true
    const next = Effect.flatMap(workers.events.takeAll, ([events, done]) => {
      open = !done
      return inTurn(handleAll(events))
    })
    const listening = yield* Effect.forkScoped(
      Effect.whileLoop({ while: () => open, body: () => next, step: () => {} })
    )
    const final = yield* outcome
    if (oneForOne) {
      // The group keeps what comes after the end for the next attempt.
      yield* Effect.zipRight(workers.events.end, Fiber.await(listening))
      oneForOne.last = { outcome: final, ranks, now: alarms.now(), unheard }
    }
    return final
  })

/** The type parameters show the compiler that the handler for a tag takes the values of that tag. */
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
