import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Random from "effect/Random"
import type { Fault, When } from "./inject.js"

/**
 * How a rank makes one step's sums, if not one after the other.
 * - `retry`: it times the first out, and runs that Effect again.
 * - `remake`: the same, but each try is a new Effect.
 * - `skip`: it races the first against a timer, and goes on without it if it loses.
 * - `together`: it runs both at once, in an order of its own.
 * - `inside`: the same, but each is made only when its turn comes. All ranks must do this alike.
 * - `apart`: it runs the second while another fiber may be in the first.
 */
export interface Move {
  readonly how: "retry" | "remake" | "skip" | "together" | "inside" | "apart"
  readonly attempt: number
  readonly rank: number | "every"
  readonly step: number
  /** Its timeout, or its longest delay. */
  readonly millis: number
  /** It ignores a `CollectiveUsageError`, and goes on. */
  readonly swallows: boolean
}

/** A job, and all that will go wrong with it. Times are in milliseconds. */
export interface Scenario {
  readonly worldSize: number
  readonly steps: number
  readonly recovery: "restart" | "in-place"
  readonly maxRestarts: number
  /** The period in which restarts count against `maxRestarts`. */
  readonly restartWindow: number
  /** The length of the arrays that the ranks sum. */
  readonly elements: number
  readonly faults: ReadonlyArray<Fault>
  readonly moves: ReadonlyArray<Move>
  /** The attempts whose device check fails, so that no worker starts. */
  readonly failedChecks: ReadonlyArray<number>
  /** When the job is asked to stop, or its fiber is interrupted, if ever. */
  readonly stop: { readonly how: "signal" | "interrupt"; readonly at: number } | undefined
}

/** Each deadline is longer than anything that a healthy job waits for, so only a fault can reach it. */
export const deadlines = {
  startupTimeout: Duration.seconds(40),
  healthCheckTimeout: Duration.seconds(20),
  progressTimeout: Duration.seconds(300),
  collectiveTimeout: Duration.seconds(120),
  shutdownTimeout: Duration.seconds(30)
}

export const maxStepMillis = 2000
const collectivesPerStep = 4

export const between = (least: number, most: number) => Random.nextIntBetween(least, most + 1)
export const oneOf = <const A>(...choices: readonly [A, ...Array<A>]) => Random.choice(choices)
export const chance = (probability: number) => Effect.map(Random.next, (draw) => draw < probability)

const drawFault = Effect.fnUntraced(function* (attempt: number, worldSize: number, steps: number) {
  const target = { attempt, rank: yield* between(0, worldSize - 1) }
  const when = yield* oneOf<When>(
    target,
    { ...target, after: yield* between(0, (steps * maxStepMillis) / 2) },
    { ...target, beforeCollective: yield* between(1, steps * collectivesPerStep) },
    { ...target, beforeCollective: yield* between(1, collectivesPerStep) },
    { ...target, inTeardown: true }
  )
  const [startup, grace] = [Duration.toMillis(deadlines.startupTimeout), Duration.toMillis(deadlines.shutdownTimeout)]
  return yield* oneOf<Fault>(
    { _tag: "Crash", ...when },
    { _tag: "Crash", ...when },
    { _tag: "Fail", ...when, error: new Error("an injected failure") },
    { _tag: "Hang", ...when },
    { _tag: "Freeze", ...when },
    { _tag: "StuckStream", ...when },
    { _tag: "SlowStart", ...target, delay: yield* between(1, 2 * startup) },
    // A fiber cannot be killed, so one that outlasted the grace period would be left running.
    { _tag: "SlowStop", ...target, delay: yield* between(1, grace / 4) }
  )
})

const drawMove = Effect.fnUntraced(function* (attempt: number, worldSize: number, steps: number) {
  const how = yield* oneOf("retry", "remake", "skip", "together", "inside", "apart")
  return {
    how,
    attempt,
    rank: how === "inside" || (yield* chance(0.3)) ? "every" : yield* between(0, worldSize - 1),
    step: yield* between(1, steps),
    millis: yield* between(maxStepMillis / 20, maxStepMillis / 2),
    swallows: yield* chance(0.3)
  } satisfies Move
})

/** Draws a scenario from `Random`. Its faults stop after a few attempts. */
export const drawScenario: Effect.Effect<Scenario> = Effect.gen(function* () {
  const worldSize = yield* between(1, 6)
  const steps = yield* between(2, 6)
  const faults: Array<Fault> = []
  const failedChecks: Array<number> = []
  const moves: Array<Move> = []
  const troubled = yield* between(0, 6)
  for (let attempt = 0; attempt <= troubled; attempt++) {
    if (yield* chance(0.5)) moves.push(yield* drawMove(attempt, worldSize, steps))
  }
  for (let attempt = 0; attempt < troubled; attempt++) {
    if (yield* chance(0.1)) failedChecks.push(attempt)
    for (let count = yield* between(1, 3); count > 0; count--) faults.push(yield* drawFault(attempt, worldSize, steps))
  }
  const stop = { how: yield* oneOf("signal", "interrupt"), at: yield* between(0, 30_000) }
  return {
    worldSize,
    steps,
    elements: (yield* chance(0.03)) ? yield* between(10_000, 100_000) : 1,
    faults,
    moves,
    failedChecks,
    recovery: yield* oneOf("restart", "in-place"),
    maxRestarts: yield* oneOf(0, 1, 2, 3, 10, 10, 10),
    restartWindow: (yield* chance(0.3)) ? yield* between(1000, 200_000) : Number.POSITIVE_INFINITY,
    stop: (yield* chance(0.2)) ? stop : undefined
  }
})
