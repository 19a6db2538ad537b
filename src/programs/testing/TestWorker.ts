/** One worker's services, with no supervisor and no other rank. */
import { hostname } from "node:os"
import * as Context from "effect/Context"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import * as Mailbox from "effect/Mailbox"
import type * as Request from "effect/Request"
import type * as Schema from "effect/Schema"
import * as Scope from "effect/Scope"
import type { RequestError } from "../../errors/handle.js"
import type { JobError } from "../../errors/job.js"
import { CheckpointStorage } from "../../layers/checkpoint-store/CheckpointStorage.js"
import { makeMemoryStorage } from "../../layers/checkpoint-store/memoryStorage.js"
import { makeMemory } from "../../layers/worker/rankState.js"
import { makeRouter } from "../../layers/worker/router.js"
import { makeServices, type WorkerServices } from "../../layers/worker/services.js"
import { makeDispatcher } from "../../layers/worker-group/pool/dispatcher.js"
import { relay } from "../../layers/worker-group/pool/relay.js"
import type { Attempt, Verdict } from "../../services/Attempt.js"
import type { WorkerMessage } from "../../services/Protocol.js"
import { defaultSettings } from "../../services/Settings.js"
import type { LocalWorkers, WorkerEvent } from "../../services/WorkerGroup.js"
import { makeCall } from "../start/call.js"
import { type Heard, makeAnswers } from "./worker/answers.js"
import { makeWithPeers, type Peers } from "./worker/peers.js"

export type { Heard, Peers }

export interface Options {
  /** 0 by default. */
  readonly rank?: number | undefined
  /** By default, just enough for `rank`. */
  readonly worldSize?: number | undefined
  /** 0 by default. */
  readonly attempt?: number | undefined
  /** By default, every other rank gives to a collective what this one gives. */
  readonly peers?: Peers | undefined
}

/** The test's side of the worker. */
export class Controls extends Context.Tag("effect-regroup/TestWorker")<
  Controls,
  {
    readonly heard: Effect.Effect<Heard>
    readonly stop: Effect.Effect<void>
    readonly call: (request: Schema.TaggedRequest.Any) => Effect.Effect<unknown, unknown, unknown>
  }
>() {}

const failedWith = (error: JobError): Verdict => ({
  outcome: { _tag: "Failed", error, casualties: [], retry: "never", stacks: [], notes: [] },
  restartAfter: null
})

const make = Effect.fnUntraced(function* ({ attempt = 0, rank = 0, worldSize = rank + 1, peers }: Options) {
  if (![rank, worldSize].every(Number.isSafeInteger) || rank < 0 || rank >= worldSize) {
    return yield* Effect.die(new RangeError(`there is no rank ${rank} in a world of ${worldSize}`))
  }
  const host = hostname()
  const { on, route } = makeRouter()
  const { answer, snapshot, stop } = makeAnswers()
  const storage = makeMemoryStorage()

  // Requests take the way that they take in a job.
  const dispatcher = makeDispatcher()
  const events = yield* Mailbox.make<WorkerEvent>()
  const own: LocalWorkers = {
    events,
    command: (command) => (command._tag === "Send" ? route(command.message) : Effect.void),
    stop: () => Effect.void
  }
  const alone: Attempt = {
    ...{ runId: "test", number: attempt, restarts: attempt, worldSize, master: undefined },
    ...{ nodes: [{ host, firstRank: rank, size: 1 }], nodeRank: 0, ranks: [rank] }
  }
  const served = yield* Effect.orDie(
    dispatcher.serve({ start: () => Effect.succeed(own) }).start(alone, { workers: [{}] })
  )
  yield* relay(
    served.events,
    () => {},
    () => 0
  )

  const send = Effect.fnUntraced(function* (message: WorkerMessage) {
    const reply = answer(message)
    yield* events.offer({ _tag: "Said", rank, message })
    if (reply?._tag === "SaveOpened") yield* Effect.orDie(storage.makeFolder(reply.path))
    if (reply !== undefined) yield* route(reply)
    if (message._tag !== "Fail") return
    yield* served.stop(failedWith(message.error), Duration.zero)
    dispatcher.close(`the worker has failed: ${message.error.message}`)
  })
  const services = yield* makeServices(
    { rank, attempt, host, worldSize, send, on },
    makeWithPeers({ rank, worldSize, attempt }, peers ?? (({ own }) => own)),
    yield* makeMemory,
    { heartbeat: null, monitorInterval: defaultSettings.monitorInterval }
  ).pipe(Effect.provideService(CheckpointStorage, storage))

  const scope = yield* Effect.acquireRelease(Scope.make(), (scope, exit) =>
    Effect.zipRight(route({ _tag: "Teardown", reason: "the test is over" }), Scope.close(scope, exit))
  )
  const controls = Controls.of({
    heard: Effect.sync(snapshot),
    stop: Effect.gen(function* () {
      stop.asked = true
      yield* route({ _tag: "StopPlan", call: 0 })
      yield* served.command({ _tag: "Send", ranks: [rank], message: { _tag: "Drain", reason: "stop" } })
    }),
    call: makeCall(dispatcher, Duration.infinity, (error) => error)
  })
  return services.pipe(Context.add(Scope.Scope, scope), Context.add(Controls, controls))
})

/**
 * Gives a worker all its services. Collectives return at once, and checkpoints are kept in memory.
 *
 * @example
 * ```ts
 * import { Effect } from "effect"
 * import { Collective } from "effect-regroup"
 * import { TestWorker } from "effect-regroup/testing"
 *
 * const worker = Effect.flatMap(Collective, (group) => group.allReduce(10))
 * const alone = Effect.provide(worker, TestWorker.layer({ rank: 1, worldSize: 4 }))
 * console.log(await Effect.runPromise(alone)) // prints: 40
 * ```
 */
export const layer = (options: Options = {}): Layer.Layer<WorkerServices | Controls> =>
  Layer.scopedContext(make(options))

/** What the worker has told its supervisor so far. */
export const heard: Effect.Effect<Heard, never, Controls> = Effect.flatMap(Controls, (controls) => controls.heard)

/** Asks the worker to stop, through `Checkpoints.shouldStop` and its `Inbox`. */
export const stop: Effect.Effect<void, never, Controls> = Effect.flatMap(Controls, (controls) => controls.stop)

/** Sends a request to the worker's `Inbox`, as a job's `call` does. */
export function call<Req extends Schema.TaggedRequest.All>(
  request: Req
): Effect.Effect<
  Request.Request.Success<Req>,
  Request.Request.Error<Req> | JobError | RequestError,
  Schema.SerializableWithResult.Context<Req> | Controls
>
export function call(request: Schema.TaggedRequest.Any): Effect.Effect<unknown, unknown, unknown> {
  return Effect.flatMap(Controls, (controls) => controls.call(request))
}
