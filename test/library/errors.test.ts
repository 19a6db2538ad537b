import { expect, it } from "@effect/vitest"
import { Cause, Data, Effect, Exit, Layer, Schedule } from "effect"
import {
  Collective,
  Devices,
  InsufficientClusterResourcesError,
  launch,
  Monitor,
  narrowErrors,
  Restart,
  start,
  unwrapErrors
} from "effect-regroup"
import { serve, Work } from "../pool/requests.js"
import { within } from "../pool/support.js"

class Diverged extends Data.TaggedError("Diverged")<{ readonly by: number }> {}
class BadBatch extends Data.TaggedError("BadBatch") {}

const failing = (...errors: Array<unknown>) =>
  Effect.flatMap(Collective, ({ attempt }) =>
    errors[attempt] ? Effect.fail(errors[attempt]) : Effect.succeed(attempt)
  )

it.effect("a worker's own tags have their own budgets and schedules, and can be caught", () =>
  Effect.gen(function* () {
    const restart = Restart.byTag({
      Diverged: Schedule.recurWhile(({ by }) => by < 5),
      BadBatch: 1,
      UserExceptionWithTraceback: 1
    })
    const run = (...errors: Array<unknown>) =>
      launch(failing(...errors), { restart }).pipe(
        unwrapErrors,
        Effect.catchTags({ Diverged: ({ by }) => Effect.succeed(by), BadBatch: () => Effect.succeed("bad") })
      )
    const [slightly, badly] = [new Diverged({ by: 1 }), new Diverged({ by: 9 })]
    expect(yield* run(slightly, new BadBatch(), slightly, "other")).toEqual([4])
    expect(yield* run(slightly, badly)).toBe(9)
    expect(yield* run(new BadBatch(), slightly, new BadBatch())).toBe("bad")
    expect(yield* Effect.flip(run("one", "two"))).toBe("two")
  })
)

it.effect("a defect stays wrapped, even one with a tag", () =>
  Effect.gen(function* () {
    const job = launch(Effect.die(new BadBatch()), { restart: Restart.byTag({ BadBatch: -1 }) })
    expect((yield* Effect.flip(unwrapErrors(job)))._tag).toBe("UserExceptionWithTraceback")
  })
)

it.effect("narrowErrors makes a defect of a device's error alone", () =>
  Effect.gen(function* () {
    const place = new InsufficientClusterResourcesError({ ranks: [], needed: 1, available: 0, reason: "none" })
    const devices = Layer.succeed(Devices, { place, check: Effect.void })
    const exit = yield* Effect.exit(narrowErrors(launch(Effect.void, { devices })))
    expect(Exit.isFailure(exit) && Cause.isDie(exit.cause)).toBe(true)
    expect((yield* Effect.flip(narrowErrors(launch(Effect.fail("x"))))).error).toBe("x")
  })
)

it.effect("a logged failure shows the worker's frames", () =>
  Effect.gen(function* () {
    const parse = Effect.fn("parse")(function* () {
      return yield* new BadBatch()
    })
    const printed = Cause.pretty(yield* Effect.flip(Effect.sandbox(launch(parse()))))
    expect(printed).toMatch(/failed with BadBatch.*\n +at .*errors\.test\.ts.*\n +at parse /)
    expect(printed).not.toContain("src/layers")
  })
)

it.scoped("the error of a hang has the stacks, for the job and for a call", () =>
  Effect.gen(function* () {
    const stuck = Effect.flatMap(Monitor, ({ section }) => section("load", { timeout: 100 })(Effect.never))
    const error = yield* within(100, Effect.flip(launch(stuck)))
    expect(error.stacks).toEqual([{ ranks: [0], stack: "  in load" }])
    expect(Cause.pretty(Cause.fail(error))).toContain("in load")

    const job = yield* start(Effect.withSpan(serve({ timeout: 100 }), "pool"))
    const lost = yield* within(100, Effect.flip(job.call(new Work({ millis: 0, fault: "hang" }))))
    expect(lost.stacks).toEqual([{ ranks: [0], stack: expect.stringContaining("in pool") }])
  })
)
