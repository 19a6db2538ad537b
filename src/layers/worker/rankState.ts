import type * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as ExecutionStrategy from "effect/ExecutionStrategy"
import * as Exit from "effect/Exit"
import * as Layer from "effect/Layer"
import * as Option from "effect/Option"
import * as Schema from "effect/Schema"
import * as Scope from "effect/Scope"
import { Collective } from "../../services/Collective.js"
import type { DeviceStream } from "../../services/DeviceStream.js"
import type { Recovery } from "../../services/Recovery.js"
import * as ThreadDeviceStream from "./device-stream/ThreadDeviceStream.js"

/** What lasts as long as a rank does. */
export interface Memory {
  /** The rank's own stream, so a survivor keeps its thread and its longer deadline. */
  readonly stream: DeviceStream["Type"]
  /** Each attempt calls it once. */
  readonly recovery: (group: Collective["Type"]) => Recovery["Type"]
}

const Steps = Schema.Array(Schema.JsonNumber)

const newestShared = (lists: ReadonlyArray<ReadonlyArray<number>>): Option.Option<number> => {
  const sets = lists.map((steps) => new Set(steps))
  const newestFirst = lists[0]?.toSorted((a, b) => b - a)
  return Option.fromNullable(newestFirst?.find((step) => sets.every((steps) => steps.has(step))))
}

const makeRecovery = (life: Scope.Scope): Memory["recovery"] => {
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
    // The caller's group may be one that a `workerLayer` put in the default's place.
    agree: (steps) =>
      Effect.serviceOption(Collective).pipe(
        Effect.flatMap((callers) => Option.getOrElse(callers, () => group).allGather(Steps, [...steps])),
        Effect.map(newestShared)
      )
  })
}

/** The scope closes when the rank is replaced or the job ends. */
export const makeMemory: Effect.Effect<Memory, never, Scope.Scope> = Effect.all({
  stream: ThreadDeviceStream.make(),
  recovery: Effect.map(Effect.scope, makeRecovery)
})
