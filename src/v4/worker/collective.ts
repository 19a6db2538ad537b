/** The core's `Collective` as Effect 4's, and the way back for one that a `workerLayer` has replaced. */
import * as Effect3 from "effect/Effect"
import * as Schema3 from "effect/Schema"
import * as Context from "effect4/Context"
import * as Effect from "effect4/Effect"
import * as Fiber from "effect4/Fiber"
import * as Schema from "effect4/Schema"
import * as Core from "../../index.js"
import { onBehalfOf } from "../../layers/worker/branches.js"
import { callerOf } from "../bridge/callers.js"
import { schemaToCore } from "../bridge/codecs.js"
import { errorToCore } from "../bridge/coreErrors.js"
import { fromCore } from "../bridge/fromCore.js"
import { errorFromCore } from "../bridge/nativeErrors.js"
import { toCore } from "../bridge/toCore.js"
import type { CollectiveError } from "../errors.js"
import { Collective, type Group, type ReduceOptions } from "../services.js"
import type { NumericArray, ReduceOp } from "../shapes.js"

/** The core notes who made a call, as well as who runs it. */
const call = <A, E, R>(make: () => Effect3.Effect<A, E, R>) =>
  fromCore(onBehalfOf(callerOf(Fiber.getCurrent()), make), { collective: true })

const group = (core: Core.Group): Group => {
  function allReduce(value: number, op?: ReduceOp): Effect.Effect<number, CollectiveError>
  function allReduce<T extends NumericArray>(
    values: T,
    op?: ReduceOp,
    options?: ReduceOptions
  ): Effect.Effect<T, CollectiveError>
  function allReduce(
    value: number | NumericArray,
    op?: ReduceOp,
    options?: ReduceOptions
  ): Effect.Effect<unknown, CollectiveError> {
    return typeof value === "number"
      ? call(() => core.allReduce(value, op))
      : call(() => core.allReduce(value, op, options))
  }
  return {
    // Each use is a call of its own, as in the core.
    get barrier() {
      return call(() => core.barrier)
    },
    broadcast: (schema, value, options) => call(() => core.broadcast(schemaToCore(schema), value, options)),
    allGather: (schema, value) => call(() => core.allGather(schemaToCore(schema), value)),
    allReduce
  }
}

/** A spread would read each getter once and for all. */
const merge = <A extends object, B extends object>(first: A, second: B) =>
  Object.defineProperties(first, Object.getOwnPropertyDescriptors(second)) as A & B

export const collective = (core: Core.Collective["Type"]): Collective["Service"] =>
  merge(group(core), {
    rank: core.rank,
    get worldSize() {
      return core.worldSize
    },
    attempt: core.attempt,
    subgroup: (name, ranks) =>
      Effect.map(fromCore(core.subgroup(name, ranks)), (sub) =>
        merge(group(sub), { name: sub.name, ranks: sub.ranks, destroy: fromCore(sub.destroy) })
      ),
    abort: (cause) => fromCore(core.abort(errorToCore(cause))),
    needsReinit: fromCore(core.needsReinit)
  } satisfies Omit<Collective["Service"], keyof Group>)

/** The core's other services use their caller's `Collective`, and only these members of it. */
const standIn = (own: Collective["Service"]): Pick<Core.Collective["Type"], "rank" | "abort" | "allGather"> => ({
  rank: own.rank,
  abort: (cause) => toCore(own.abort(errorFromCore(cause))),
  allGather: (schema, value) =>
    Effect3.orDie(Schema3.encode(schema)(value)).pipe(
      Effect3.flatMap((encoded) => toCore(own.allGather(Schema.Unknown, encoded))),
      Effect3.flatMap((all) => Effect3.orDie(Schema3.decodeUnknown(Schema3.Array(schema))(all)))
    )
})

/** As `fromCore`, for an effect that looks up its caller's `Collective`. */
export const withCallersGroup = <A, E>(effect: Effect3.Effect<A, E>) =>
  Effect.withFiber(({ context }) => {
    const own = Context.getOrUndefined(context, Collective)
    // `standIn` has all that is used.
    return fromCore(
      own ? Effect3.provideService(effect, Core.Collective, standIn(own) as Core.Collective["Type"]) : effect
    )
  })
