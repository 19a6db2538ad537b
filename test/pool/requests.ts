/** The requests of these tests, and a worker that answers them, as fibers or through `main.ts`. */
import { Effect, Schema } from "effect"
import { Collective, Inbox, Monitor } from "effect-regroup"

export class Odd extends Schema.TaggedError<Odd>()("Odd", { n: Schema.BigInt }) {}

export class Halve extends Schema.TaggedRequest<Halve>()("Halve", {
  payload: { n: Schema.BigInt },
  success: Schema.BigInt,
  failure: Odd
}) {}

/** Takes `millis`, and says who answered. `fault` strikes only a rank that began in one of the first `until` attempts. */
export class Work extends Schema.TaggedRequest<Work>()("Work", {
  payload: {
    millis: Schema.Number,
    fault: Schema.optional(Schema.Literal("throw", "hang", "block", "SIGKILL", "SIGTERM"))
  },
  success: Schema.Struct({ rank: Schema.Number, attempt: Schema.Number, pid: Schema.Number, local: Schema.String }),
  failure: Schema.Never
}) {}

export const serve = (options: { concurrency?: number; timeout?: number } = {}) =>
  Effect.gen(function* () {
    const [{ attempt, rank }, inbox, monitor] = yield* Effect.all([Collective, Inbox, Monitor])
    const work = ({ fault, millis }: Work) =>
      Effect.gen(function* () {
        if (fault === "throw") throw new RangeError("a poisoned request")
        if (fault === "block") Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0)
        if (fault === "SIGKILL" || fault === "SIGTERM") process.kill(process.pid, fault)
        if (fault !== undefined) yield* Effect.never
        if (millis > 0) yield* Effect.sleep(millis)
        return { rank, attempt, pid: process.pid, local: `${process.env.LOCAL_RANK}/${process.env.LOCAL_WORLD_SIZE}` }
      }).pipe(monitor.section("work", { timeout: options.timeout }))
    yield* inbox.serve(
      Schema.Union(Halve, Work),
      { Halve: ({ n }) => (n % 2n === 0n ? Effect.succeed(n / 2n) : new Odd({ n })), Work: work },
      options
    )
  })
