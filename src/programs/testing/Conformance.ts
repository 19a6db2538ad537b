/** The suite that Regroup's own groups pass, for a `WorkerGroup` of one's own. It needs no particular test runner. */
import * as Cause from "effect/Cause"
import * as Clock from "effect/Clock"
import * as Data from "effect/Data"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Schema from "effect/Schema"
import { definitions } from "./conformance/checks.js"
import { type JobOptions, type Launch, makeJob } from "./conformance/job.js"
import { BadBatch } from "./conformance/workers.js"

export { worker } from "./conformance/job.js"
export type { JobOptions, Launch }

/** For `launch` and for the workers, wherever a failure has to be encoded. */
export const schemas = { error: Schema.Union(BadBatch, Schema.String) }

export interface Options {
  /** Whether the group keeps survivors, given `recovery: "in-place"`. With `false`, that is not checked. */
  readonly inPlace?: boolean | undefined
  /** Whether each rank has an event loop of its own. With `false`, no check blocks one. */
  readonly isolated?: boolean | undefined
  /** The deadline that a hung rank is to miss, and no healthy rank: 3 seconds by default. */
  readonly deadline?: Duration.DurationInput | undefined
  /** How long one check may take: a minute by default. */
  readonly timeout?: Duration.DurationInput | undefined
}

export class ConformanceError extends Data.TaggedError("ConformanceError")<{
  readonly check: string
  readonly reason: string
}> {
  override get message(): string {
    return `the group fails the check "${this.check}": ${this.reason}`
  }
}

export interface Check<R = never> {
  readonly name: string
  /** It takes real time, under `TestClock` too. */
  readonly run: Effect.Effect<void, ConformanceError, R>
}

const reasonOf = (cause: Cause.Cause<unknown>) => {
  const error = Cause.squash(cause)
  return error instanceof Error && error.name === "AssertionError" ? error.message : Cause.pretty(cause)
}

/**
 * The checks for the group that `launch` uses. Its ranks must run on this machine.
 *
 * @example
 * ```ts no-run
 * import { test } from "node:test"
 * import { Effect } from "effect"
 * import { launch } from "effect-regroup"
 * import { Conformance } from "effect-regroup/testing"
 *
 * const inFibers: Conformance.Launch = (scenario, options) => launch(Conformance.worker(scenario), options)
 * for (const { name, run } of Conformance.checks(inFibers, { isolated: false })) {
 *   test(name, () => Effect.runPromise(run))
 * }
 * ```
 */
export const checks = <R = never>(launch: Launch<R>, options: Options = {}): ReadonlyArray<Check<R>> => {
  const deadline = Duration.decode(options.deadline ?? "3 seconds")
  const timeout = Duration.decode(options.timeout ?? "1 minute")
  return definitions
    .filter(({ needs }) => needs === undefined || options[needs] !== false)
    .map(({ name, run }) => {
      const failure = (reason: string) => new ConformanceError({ check: name, reason })
      const withContext = Effect.flatMap(Effect.context<R>(), (context) => {
        const provided: Launch = (scenario, options) => Effect.provide(launch(scenario, options), context)
        return Effect.scoped(run({ deadline, job: (name, options) => makeJob(provided, name, options) }))
      })
      return {
        name,
        run: withContext.pipe(
          Effect.catchAllCause((cause) => failure(reasonOf(cause))),
          // A broken group may never stop.
          Effect.disconnect,
          Effect.timeoutFail({
            duration: timeout,
            onTimeout: () => failure(`it had not ended after ${Duration.format(timeout)}`)
          }),
          Effect.withClock(Clock.make())
        )
      }
    })
}
