import * as Clock from "effect/Clock"
import * as Effect from "effect/Effect"
import * as Option from "effect/Option"
import { formatDuration } from "../../../../errors/format.js"
import { traitsOf } from "../../../../errors/traits.js"
import type { Attempt, Outcome } from "../../../../services/Attempt.js"
import { Journal } from "../../../../services/Journal.js"
import { Shutdown } from "../../../../services/Shutdown.js"
import type { Enrol, Launcher, MakeLauncher, RankSpec } from "../../spec/launcher.js"
import type { Program } from "../../spec/options.js"
import { makeTemplateManager } from "./manager.js"

/**
 * A template that is still importing does once what every cold rank would do, so waiting for it is the quicker way
 * unless it is stuck. It gets as long as a cold start took, within these bounds, in milliseconds.
 */
const patience = { least: 5000, most: 600_000, unmeasured: 30_000, afterMiss: 1000 }

interface Running {
  readonly warm: boolean
  readonly onTrial: boolean
  readonly since: number
  /** One of this node's ranks has reached its first collective. */
  ready: boolean
}

/** Whether the restart is free because the warm start may have caused the failure. */
const isFreeRetry = (outcome: Outcome): boolean =>
  outcome._tag === "Failed" && outcome.retry === "free" && !traitsOf(outcome.error).mayBeFree

/** Forks a Python program's ranks from a template: on restarts, or with `first` from the first start on. */
export const warmLauncher = (program: Extract<Program, { _tag: "Python" }>, first: boolean): MakeLauncher<Journal> =>
  Effect.fnUntraced(function* (host, cold) {
    const journal = yield* Journal
    const shutdown = yield* Shutdown
    const clock = yield* Effect.clock
    const note = (message: string, attempt?: number) =>
      journal.record({ _tag: "Notice", level: "info", topic: "warm", message, attempt })
    const manager = yield* makeTemplateManager(host, program, note)

    let startsWarm = first
    let running: Running | undefined
    /** How long the last cold attempt took to reach its first collective, if one has. */
    let coldTime: number | undefined
    /** The last wait for the template ran out. */
    let missed = false
    /** The job's one free retry. `retrying` lasts until the cold attempt shows whether the warm start was to blame. */
    let trial: "open" | "retrying" | "spent" = "open"

    const findTemplate = Effect.fnUntraced(function* (specs: ReadonlyArray<RankSpec>) {
      if (trial === "retrying") return yield* Effect.fail("the last warm start failed before its first collective")
      if (running === undefined) yield* manager.prepare(specs, true)
      const usual = Math.min(Math.max(coldTime ?? patience.unmeasured, patience.least), patience.most)
      const limit = missed ? patience.afterMiss : usual
      const answer = yield* manager
        .ready(specs)
        .pipe(
          Effect.raceFirst(Effect.zipRight(shutdown.requested, Effect.fail("the job is stopping"))),
          Effect.either,
          Effect.timeoutOption(limit)
        )
      missed = Option.isNone(answer)
      return yield* Option.getOrElse(answer, () =>
        Effect.fail(`the template was not ready in ${formatDuration(limit)}`)
      )
    })

    const launch = Effect.fnUntraced(function* (attempt: Attempt, plain: ReadonlyArray<RankSpec>, enrol: Enrol) {
      const template =
        running === undefined && !startsWarm
          ? undefined
          : yield* Effect.catchAll(findTemplate(plain), (reason) =>
              Effect.as(note(`attempt ${attempt.number} starts cold: ${reason}`, attempt.number), undefined)
            )
      const warm = template !== undefined
      const onTrial = warm && trial === "open" && coldTime !== undefined
      running = { warm, onTrial, since: yield* Clock.currentTimeMillis, ready: false }
      const specs = plain.map((spec) => ({ ...spec, env: { ...spec.env, ...manager.recordingEnvironment(spec) } }))
      if (template === undefined)
        return yield* Effect.tap(cold.start(attempt, specs, enrol), manager.prepare(plain, false))
      yield* template.fork(specs, (spec, process) => enrol(spec, { ...process, warm, onTrial }))
    })

    const launcher: Launcher = {
      start: launch,
      // This node joins a running job, so even its first start should be as quick as the other nodes' restart.
      prepare: (specs) =>
        Effect.suspend(() => {
          startsWarm = true
          return Effect.ignore(findTemplate(specs))
        }),
      ready: () => {
        if (running === undefined || running.ready) return
        running.ready = true
        if (running.warm) return
        coldTime = clock.unsafeCurrentTimeMillis() - running.since
        if (trial !== "retrying") return
        trial = "spent"
        manager.ruleOut("a warm start failed before its first collective, and a cold one did not")
      },
      decided: ({ outcome, restartAfter }) =>
        Effect.suspend(() => {
          if (trial === "retrying") trial = "spent"
          else if (running?.onTrial && !running.ready && isFreeRetry(outcome)) trial = "retrying"
          return restartAfter === null ? Effect.void : manager.hurry
        })
    }
    return launcher
  })
