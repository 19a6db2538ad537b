/** The workers of the conformance suite, in Effect 4. Each does what the core's worker of that name does. */
import * as Effect3 from "effect/Effect"
import * as Context from "effect4/Context"
import * as Effect from "effect4/Effect"
import * as Layer from "effect4/Layer"
import * as Option from "effect4/Option"
import * as Schema from "effect4/Schema"
import * as Notes from "../../programs/testing/conformance/notes.js"
import type { WorkerName } from "../../programs/testing/conformance/workers.js"
import { maxPayloadBytes } from "../../services/protocol/collective.js"
import { fromCore } from "../bridge/fromCore.js"
import type { JobError } from "../errors.js"
import { Collective, DeviceStream, Monitor, Recovery, type WorkerServices } from "../services.js"
import * as ThreadDeviceStream from "../worker/ThreadDeviceStream.js"

export class NotesPort extends Context.Service<NotesPort, number>()("effect-regroup/NotesPort") {}

const note = (...args: Parameters<typeof Notes.note>) =>
  NotesPort.use((port) => fromCore(Effect3.provideService(Notes.note(...args), Notes.NotesPort, port)))

export class BadBatch extends Schema.TaggedError<BadBatch>()("BadBatch", { batch: Schema.BigInt, at: Schema.Date }) {}

const tagOf = <A, E extends { _tag: string }, R>(effect: Effect.Effect<A, E, R>) =>
  Effect.match(effect, { onFailure: (error) => error._tag, onSuccess: () => "no error" })

/** Rank 1 does `odd`, while the others wait for it in a barrier. */
const rankOne = <E, R>(odd: Effect.Effect<unknown, E, R>) =>
  Effect.gen(function* () {
    const group = yield* Collective
    yield* Effect.addFinalizer(() => note(`finalized ${group.rank}`))
    yield* group.barrier
    if (group.rank === 1) yield* odd
    else yield* group.barrier.pipe(Effect.onInterrupt(() => note(`interrupted ${group.rank}`)))
  })

function loadBatch(): never {
  throw new RangeError("no such batch")
}

class Model extends Context.Service<Model, { readonly steps: Array<number> }>()("Model") {}
const model = Layer.effect(
  Model,
  Effect.gen(function* () {
    const { attempt, rank } = yield* Collective
    yield* Effect.addFinalizer(() => note(`released ${rank} of attempt ${attempt}`))
    return { steps: [0] }
  })
)

const recovering = <E, R>(fault: Effect.Effect<unknown, E, R>) =>
  Effect.gen(function* () {
    const [group, recovery, { steps }] = yield* Effect.all([Collective, Recovery, Model])
    if (group.attempt === 0) {
      steps.push(1, 2, ...(group.rank === 0 ? [3] : []))
      yield* rankOne(fault)
    }
    const resumeFrom = Option.getOrNull(yield* recovery.agree(steps))
    return { survived: recovery.survived, steps, resumeFrom }
  }).pipe(Effect.provide(Recovery.retain(model)))

export const workers: Record<
  WorkerName,
  Effect.Effect<unknown, BadBatch | string | JobError, WorkerServices | NotesPort>
> = {
  collectives: Effect.gen(function* () {
    const group = yield* Collective
    const { rank } = group
    yield* group.barrier
    const inPair = Effect.gen(function* () {
      const pair = yield* group.subgroup("pair", [2, 1])
      const first = yield* pair.broadcast(Schema.Number, rank)
      yield* pair.destroy
      const afterDestroy = yield* tagOf(pair.barrier)
      const again = yield* group.subgroup("pair", [1, 2])
      return { first, afterDestroy, again: yield* again.allReduce(rank) }
    })
    return {
      seed: yield* group.broadcast(Schema.Number, 42 + rank),
      date: yield* group.broadcast(Schema.Date, rank === 2 ? new Date(7) : undefined, { root: 2 }),
      losses: yield* group.allGather(Schema.Number, [0.5, Number.NaN, -Infinity][rank] ?? 0),
      // Only rank order gives 0: any other order keeps the 1.
      ordered: yield* Effect.delay(group.allReduce([1, 1e16, -1e16][rank] ?? 0), 30 - 15 * rank),
      mean: yield* group.allReduce(Float32Array.of(9, rank, 2 * rank).subarray(1), "mean"),
      max: yield* group.allReduce(Int16Array.of(-rank, rank), "max"),
      pair: rank === 0 ? null : yield* inPair,
      misuse: yield* Effect.all([
        tagOf(group.broadcast(Schema.Number, 1, { root: 3 })),
        tagOf(group.allGather(Schema.Int, 0.5)),
        tagOf(group.allGather(Schema.String, "x".repeat(maxPayloadBytes))),
        tagOf(group.subgroup("others", [(rank + 1) % 3]))
      ]),
      stillUsable: yield* group.allReduce(1)
    }
  }),
  typedFailure: rankOne(Effect.fail(new BadBatch({ batch: 7n, at: new Date(5) }))),
  defect: rankOne(Effect.sync(loadBatch)),
  failingCleanUp: rankOne(
    Effect.andThen(
      Effect.addFinalizer(() => Effect.die(new Error("the clean-up broke"))),
      Effect.fail("the first cause")
    )
  ),
  signal: rankOne(
    Effect.flatMap(Monitor, (monitor) => Effect.andThen(monitor.signal("bad config", { retry: false }), Effect.never))
  ),
  leaves: rankOne(Effect.void),
  mismatch: rankOne(Effect.flatMap(Collective, (group) => group.allReduce(1))),
  rootMissing: Effect.gen(function* () {
    const group = yield* Collective
    yield* group.barrier
    if (group.rank === 0) yield* Effect.never.pipe(Effect.withSpan("loadData"))
    yield* group.broadcast(Schema.Number, 1)
  }),
  unhealthy: rankOne(
    Effect.flatMap(Monitor, (monitor) =>
      Effect.andThen(monitor.healthCheck("disk", Effect.fail(new Error("it is full"))), Effect.never)
    )
  ),
  overrun: rankOne(Effect.flatMap(Monitor, (monitor) => monitor.section("eval", { timeout: 50 })(Effect.never))),
  waits: Effect.gen(function* () {
    const group = yield* Collective
    yield* Effect.addFinalizer(() => Effect.delay(note(`finalized ${group.rank}`), 20))
    // Nobody else comes to this one, so it ends only because the groups are destroyed.
    if (group.rank === 0) yield* Effect.addFinalizer(() => Effect.ignore(group.barrier))
    yield* note(`running ${process.pid}`)
    yield* Effect.never
  }),
  hangsOnce: recovering(Effect.never),
  streamSticksOnce: recovering(
    Effect.gen(function* () {
      const stream = yield* ThreadDeviceStream.make({ timeout: 100, abortTimeout: 10 })
      yield* stream.enqueue(() => void Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0))
      yield* stream.synchronize
    })
  ),
  stream: Effect.gen(function* () {
    const { rank } = yield* Collective
    const square = yield* (yield* DeviceStream).enqueue((x: number) => x * x, rank)
    return yield* square.result
  }),
  blocksLoop: rankOne(
    Effect.andThen(
      note("blocking", { stayOpen: true }),
      Effect.sync(() => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0))
    )
  )
}
