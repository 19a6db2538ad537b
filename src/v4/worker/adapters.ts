/** The core's services of a worker, as those of Effect 4. */

import * as Context3 from "effect/Context"
import * as Deferred3 from "effect/Deferred"
import * as Effect3 from "effect/Effect"
import * as Fiber3 from "effect/Fiber"
import * as Layer3 from "effect/Layer"
import type * as Option3 from "effect/Option"
import * as Schema3 from "effect/Schema"
import type * as Scope3 from "effect/Scope"
import * as Context from "effect4/Context"
import * as Effect from "effect4/Effect"
import * as Layer from "effect4/Layer"
import * as Option from "effect4/Option"
import type * as Schema from "effect4/Schema"
import * as Core from "../../index.js"
import { schemaToCore } from "../bridge/codecs.js"
import { errorToCore } from "../bridge/coreErrors.js"
import { durationFromCore, withCoreDurations } from "../bridge/durations.js"
import { fromCore, scopedFromCore } from "../bridge/fromCore.js"
import { requestClassOf } from "../bridge/requests.js"
import { scopedToCore, toCore } from "../bridge/toCore.js"
import type { CheckpointWriteError } from "../errors.js"
import { Inbox, type Procedure, type Procedures } from "../Inbox.js"
import {
  type Checkpoint,
  type CheckpointFolder,
  Checkpoints,
  Collective,
  DeviceStream,
  Monitor,
  Recovery,
  Snapshots
} from "../services.js"
import type { SaveOptions } from "../shapes.js"
import { collective, withCallersGroup } from "./collective.js"

const optionFromCore = <A>(option: Option3.Option<A>) =>
  option._tag === "Some" ? Option.some(option.value) : Option.none()

const monitor = (core: Core.Monitor["Type"]): Monitor["Service"] => ({
  signal: (error, options) => fromCore(core.signal(errorToCore(error), options)),
  ready: fromCore(core.ready),
  progress: fromCore(core.progress),
  report: (metrics, options) => fromCore(core.report(metrics, options)),
  // The core only holds the section open. `self` stays in its own fiber, so that what it forks outlives the section.
  section:
    (name, options = {}) =>
    (self) => {
      const open = Effect3.gen(function* () {
        const entered = yield* Deferred3.make<void>()
        const stay = Effect3.zipRight(Deferred3.succeed(entered, undefined), Effect3.never)
        const fiber = yield* Effect3.forkDaemon(core.section(name, withCoreDurations(options, "timeout"))(stay))
        yield* entered
        return fiber
      }).pipe(Effect3.withTracerEnabled(false))
      return Effect.acquireUseRelease(
        fromCore(open),
        () => Effect.withSpan(self, name, { captureStackTrace: false }),
        (fiber) => fromCore(Effect3.asVoid(Fiber3.interrupt(fiber)))
      )
    },
  healthCheck: (name, check) => scopedFromCore(core.healthCheck(name, toCore(check)))
})

export const deviceStream = (core: Core.DeviceStream["Type"]): DeviceStream["Service"] => ({
  enqueue: (kernel, ...args) =>
    Effect.map(withCallersGroup(core.enqueue(kernel, ...args)), ({ result }) => ({ result: withCallersGroup(result) })),
  synchronize: withCallersGroup(core.synchronize),
  deadline: Effect.map(fromCore(core.deadline), durationFromCore),
  close: fromCore(core.close)
})

class Retained extends Context3.Tag("effect-regroup/v4/Retained")<Retained, Context.Context<never>>() {}

/** The core tells layers apart by reference, so each has one wrapper. */
const wrappers = new WeakMap<object, Layer3.Layer<Retained, unknown, unknown>>()

const retain = (core: Core.Recovery["Type"], layer: Layer.Layer<never, unknown, unknown>) => {
  // With the worker's own memo map, a part that the worker has built too would be released with the attempt.
  const build = Effect.flatMap(Effect.scope, (scope) => Layer.buildWithMemoMap(layer, Layer.makeMemoMapUnsafe(), scope))
  const wrapper = wrappers.get(layer) ?? Layer3.scoped(Retained, scopedToCore(build))
  wrappers.set(layer, wrapper)
  return Effect.map(fromCore(core.build(wrapper)), Context3.get(Retained))
}

const recovery = (core: Core.Recovery["Type"]): Recovery["Service"] => ({
  survived: core.survived,
  // The wrapper's key is the layer that made these services.
  build: <A, E, R>(layer: Layer.Layer<A, E, R>) => retain(core, layer) as Effect.Effect<Context.Context<A>, E, R>,
  agree: (steps) => Effect.map(withCallersGroup(core.agree(steps)), optionFromCore)
})

const checkpoint = (core: Core.Checkpoint): Checkpoint => ({
  ...core,
  read: (name) => fromCore(core.read(name)),
  readString: (name) => fromCore(core.readString(name))
})

const checkpoints = (core: Core.Checkpoints["Type"]): Checkpoints["Service"] => ({
  latest: Effect.map(fromCore(core.latest), (found) => Option.map(optionFromCore(found), checkpoint)),
  save: <E, R>(options: SaveOptions, write: (folder: CheckpointFolder) => Effect.Effect<unknown, E, R>) => {
    const save = core.save(options, (folder) =>
      toCore(write({ path: folder.path, write: (name, content) => fromCore(folder.write(name, content)) }))
    )
    // `E` crosses and comes back as itself, which the compiler cannot follow.
    return fromCore(save) as Effect.Effect<void, E | CheckpointWriteError, R>
  },
  shouldStop: fromCore(core.shouldStop)
})

const snapshots = (core: Core.Snapshots["Type"]): Snapshots["Service"] => {
  const steps = (
    count: number,
    options: { readonly schema: Schema.Codec<unknown, unknown, unknown, unknown>; readonly initial: unknown },
    step: (state: unknown, step: number) => Effect.Effect<unknown, unknown, unknown>
  ) =>
    fromCore(
      core.steps(count, { ...options, schema: schemaToCore(options.schema) }, (state, n) => toCore(step(state, n)))
    )
  // The state and `E` cross and come back as themselves, which the compiler cannot follow.
  return { steps: steps as Snapshots["Service"]["steps"] }
}

type AnyHandler = (payload: unknown) => Effect.Effect<unknown, unknown, unknown>

const inbox = (core: Core.Inbox["Type"]): Inbox["Service"] => {
  const serve = (
    procedures: Procedures<Procedure>,
    handlers: Readonly<Record<string, AnyHandler>>,
    options?: { readonly concurrency?: number | undefined }
  ) =>
    Effect.suspend(() => {
      const all = "requests" in procedures ? [...procedures.requests.values()] : [procedures]
      const answering = all.map(({ _tag }) => {
        const handler = handlers[_tag]
        if (handler === undefined) throw new TypeError(`serve was given no handler for the Rpc ${_tag}`)
        return [
          _tag,
          ({ payload }: { readonly payload: unknown }) => toCore(Effect.suspend(() => handler(payload)))
        ] as const
      })
      return fromCore(core.serve(Schema3.Union(...all.map(requestClassOf)), Object.fromEntries(answering), options))
    })
  return {
    // The service's type says that each handler takes its own tag's payload, and adds up what the handlers need.
    serve: serve as Inbox["Service"]["serve"],
    stopping: fromCore(core.stopping),
    isStopping: fromCore(core.isStopping)
  }
}

export const servicesFromCore = (core: Context3.Context<Exclude<Core.WorkerServices, Scope3.Scope>>) =>
  Context.empty().pipe(
    Context.add(Collective, collective(Context3.get(core, Core.Collective))),
    Context.add(Monitor, monitor(Context3.get(core, Core.Monitor))),
    Context.add(DeviceStream, deviceStream(Context3.get(core, Core.DeviceStream))),
    Context.add(Inbox, inbox(Context3.get(core, Core.Inbox))),
    Context.add(Recovery, recovery(Context3.get(core, Core.Recovery))),
    Context.add(Snapshots, snapshots(Context3.get(core, Core.Snapshots))),
    Context.add(Checkpoints, checkpoints(Context3.get(core, Core.Checkpoints)))
  )
