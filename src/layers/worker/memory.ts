import type * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as ExecutionStrategy from "effect/ExecutionStrategy"
import * as Exit from "effect/Exit"
import * as Layer from "effect/Layer"
import * as Option from "effect/Option"
import * as Schema from "effect/Schema"
import * as Scope from "effect/Scope"
import type { Collective } from "../../services/Collective.js"
import type { Recovery } from "../../services/Recovery.js"

/** What lasts as long as a rank does. Each attempt calls it once, for its `Recovery`. */
export type Memory = (group: Collective["Type"]) => Recovery["Type"]

const Steps = Schema.Array(Schema.JsonNumber)

const newestShared = (lists: ReadonlyArray<ReadonlyArray<number>>): Option.Option<number> => {
  const sets = lists.map((steps) => new Set(steps))
  const newestFirst = lists[0]?.toSorted((a, b) => b - a)
  return Option.fromNullable(newestFirst?.find((step) => sets.every((steps) => steps.has(step))))
}

/** `life` closes when the rank is replaced or the job ends. */
export const makeMemory = (life: Scope.Scope): Memory => {
  const built = new Map<object, { readonly lock: Effect.Semaphore; services?: Context.Context<never> }>()
  let attempts = 0

  const build = <A, E, R>(layer: Layer.Layer<A, E, R>) =>
    Effect.suspend(() => {
      const entry = built.get(layer) ?? { lock: Effect.unsafeMakeSemaphore(1) }
      built.set(layer, entry)
      return entry.lock.withPermits(1)(
        Effect.gen(function* () {
          // The entry's key is the layer that made these services.
          if (entry.services !== undefined) return entry.services as Context.Context<A>
          const scope = yield* Scope.fork(life, ExecutionStrategy.sequential)
          // A build that fails or is interrupted leaves nothing behind, and the next attempt tries again.
          const services = yield* Effect.onError(Layer.buildWithScope(layer, scope), (cause) =>
            Scope.close(scope, Exit.failCause(cause))
          )
          entry.services = services
          return services
        })
      )
    })

  return (group) => ({
    survived: attempts++ > 0,
    build,
    agree: (steps) => Effect.map(group.allGather(Steps, [...steps]), newestShared)
  })
}
