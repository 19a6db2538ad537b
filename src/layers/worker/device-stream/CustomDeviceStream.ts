import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import type * as Scope from "effect/Scope"
import { DeviceStream } from "../../../services/DeviceStream.js"
import { summarize } from "../failure.js"
import { makeBacklog } from "./backlog.js"
import { type Backend, type Device, makeStream, type Options } from "./synchronizer.js"

export type { Device, Options }

/**
 * Puts the deadline around any device's own synchronize. Kernels run in this thread, in order, so they should only
 * launch the device's work, not wait for it.
 */
export const make = <R = never>(
  device: Device<R>,
  options: Options = {}
): Effect.Effect<DeviceStream["Type"], never, R | Scope.Scope> =>
  Effect.gen(function* () {
    const context = yield* Effect.context<R>()
    const backlog = makeBacklog()
    let queue = { tail: Promise.resolve() }

    const backend: Backend = {
      synchronize: Effect.zipRight(backlog.drain, Effect.provide(device.synchronize, context)),
      abort: device.abort && Effect.provide(device.abort, context),
      submit: (kernel, args, outcome) =>
        Effect.sync(() => {
          const [id, own] = [backlog.add(outcome), queue]
          // Kernels are plain functions that may return promises. Those of a dropped queue never run.
          own.tail = own.tail
            .then(() => (own === queue ? kernel(...args) : undefined))
            .then(
              (value) => backlog.settle(id, { value }),
              (error) => backlog.settle(id, { failure: summarize(error) })
            )
        }),
      discard: (reason) =>
        Effect.sync(() => {
          queue = { tail: Promise.resolve() }
          backlog.drop(reason, { remember: false })
        })
    }
    return yield* makeStream(backend, options)
  })

export const layer = <R = never>(
  device: Device<R>,
  options?: Options
): Layer.Layer<DeviceStream, never, Exclude<R, Scope.Scope>> => Layer.scoped(DeviceStream, make(device, options))
