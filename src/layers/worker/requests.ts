import * as Cause from "effect/Cause"
import * as Deferred from "effect/Deferred"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as Fiber from "effect/Fiber"
import * as FiberMap from "effect/FiberMap"
import * as Runtime from "effect/Runtime"
import * as Schema from "effect/Schema"
import * as Tracer from "effect/Tracer"
import type { Inbox } from "../../services/Inbox.js"
import { maxPayloadBytes } from "../../services/protocol/collective.js"
import type { Reply, Request } from "../../services/protocol/inbox.js"
import type { WorkerLink } from "../../services/WorkerLink.js"
import { summarize, toJobError } from "./failure.js"
import { fromText, toText } from "./payload.js"

/** The text in which a request or its answer travels, or why there is none. */
export const toPayload = <R>(encode: Effect.Effect<unknown, unknown, R>): Effect.Effect<string, string, R> =>
  Effect.tryMap(encode, { try: toText, catch: (cause) => cause }).pipe(
    Effect.mapError(describe),
    Effect.filterOrFail(
      (text) => Buffer.byteLength(text) <= maxPayloadBytes,
      (text) => `it is ${Buffer.byteLength(text)} bytes once encoded, and the limit is ${maxPayloadBytes}`
    )
  )

export const fromPayload = <A, R>(
  text: string,
  decode: (encoded: unknown) => Effect.Effect<A, unknown, R>
): Effect.Effect<A, string, R> =>
  Effect.try({ try: () => fromText(text), catch: (cause) => cause }).pipe(
    Effect.flatMap(decode),
    Effect.mapError(describe)
  )

/** A `ParseError` gives the Schema first and the fault last, and may quote the whole value. */
const describe = (error: unknown) => (error instanceof Error ? error.message : summarize(error)).slice(0, 2000)

type AnyHandlers = Readonly<Record<string, (request: never) => Effect.Effect<unknown, unknown, unknown>>>

interface Server {
  readonly take: (request: Request) => Effect.Effect<unknown>
  readonly cancel: (id: number) => Effect.Effect<unknown>
}

/** The fibers of the handlers that are running. */
export type Handlers = Set<Fiber.RuntimeFiber<unknown, unknown>>

/** The worker's end of `Inbox`. */
export const makeWorkerInbox = Effect.fnUntraced(function* (link: WorkerLink["Type"], busy: Handlers) {
  const told = yield* Deferred.make<"stop" | "resize">()
  let watching = false
  let server: Server | undefined

  const reply = (id: number, outcome: Reply["outcome"], text = "") => link.send({ _tag: "Reply", id, outcome, text })

  yield* link.on("Request", (request) => Effect.asVoid(server?.take(request) ?? reply(request.id, "Declined")))
  yield* link.on("Cancel", ({ id }) => Effect.asVoid(server?.cancel(id) ?? Effect.void))
  yield* link.on("Drain", ({ reason }) =>
    Effect.zipRight(link.send({ _tag: "Stopping" }), Effect.asVoid(Deferred.succeed(told, reason)))
  )
  // A waiter that cannot be interrupted, such as a finalizer, is ended through what it waits for.
  yield* link.on("Teardown", () => Effect.asVoid(Deferred.succeed(told, "stop")))

  const watch = Effect.suspend(() => {
    if (watching) return Effect.void
    watching = true
    return link.send({ _tag: "WatchDrain" })
  })
  const stopping = Effect.zipRight(watch, told)

  const answer = <I, R>(
    schema: Schema.Schema<Schema.TaggedRequest.Any, I, R>,
    handlers: AnyHandlers,
    { id, parent, payload }: Request
  ) =>
    Effect.gen(function* () {
      const request = yield* fromPayload(payload, Schema.decodeUnknown(schema))
      // The handler is looked up by this very request's tag, so it takes this request.
      const exit = yield* Effect.suspend(() => handlers[request._tag]?.(request as never) ?? Effect.never).pipe(
        Effect.withSpan(request._tag, { parent: parent && Tracer.externalSpan(parent), captureStackTrace: false }),
        Effect.matchCause({ onFailure: Exit.failCause, onSuccess: Exit.succeed })
      )
      if (Exit.isFailure(exit) && (Cause.isDie(exit.cause) || !Cause.isFailure(exit.cause))) {
        return yield* Effect.failCause(Cause.stripFailures(exit.cause))
      }
      const result = Exit.mapErrorCause(exit, (cause) => Cause.fail(Cause.originalError(Cause.squash(cause))))
      return yield* toPayload(Schema.serializeExit(request, result))
    }).pipe(
      Effect.interruptible,
      Effect.matchCauseEffect({
        onSuccess: (text) => reply(id, "Answered", text),
        onFailure: (cause) =>
          Cause.isDie(cause)
            ? link.send({ _tag: "Fail", error: toJobError(link, cause), retry: true })
            : Cause.isFailure(cause)
              ? reply(id, "Encoding", String(Cause.squash(cause)))
              : reply(id, "Interrupted", `its handler on rank ${link.rank} was interrupted`)
      })
    )

  const serve = Effect.fnUntraced(function* <I, R>(
    schema: Schema.Schema<Schema.TaggedRequest.Any, I, R>,
    handlers: AnyHandlers,
    { concurrency: capacity = 1 }: { readonly concurrency?: number | undefined } = {}
  ) {
    if (!Number.isSafeInteger(capacity) || capacity < 1) {
      return yield* Effect.die(new RangeError(`concurrency must be a whole number, 1 or more, and is ${capacity}`))
    }
    if (server !== undefined) return yield* Effect.dieMessage("this rank is already serving: give serve a union")
    const runtime = yield* Effect.runtime<unknown>()
    const running = yield* FiberMap.make<number>()
    const tags = Object.keys(handlers)
    const own: Server = {
      // It begins at once, and uninterruptibly, so that whatever happens next there is a reply.
      take: (request) =>
        Effect.sync(() => {
          const fiber = Runtime.runFork(runtime, Effect.uninterruptible(answer(schema, handlers, request)))
          FiberMap.unsafeSet(running, request.id, fiber)
          busy.add(fiber)
          fiber.addObserver(() => busy.delete(fiber))
        }),
      cancel: (id) => Effect.ignore(Effect.flatMap(FiberMap.get(running, id), Fiber.interruptFork))
    }
    const announce = (next: Server | undefined) =>
      Effect.suspend(() => {
        server = next
        return link.send({ _tag: "Serving", tags, capacity: next === undefined ? 0 : capacity })
      })
    yield* watch
    yield* Effect.acquireUseRelease(
      announce(own),
      () => Effect.zipRight(told, FiberMap.awaitEmpty(running)),
      () => announce(undefined)
    )
  }, Effect.scoped)

  return {
    // The service's type says that each handler takes its own tag's requests, and adds up what the handlers need.
    serve: serve as Inbox["Type"]["serve"],
    stopping,
    isStopping: Effect.zipRight(watch, Deferred.isDone(told))
  } satisfies Inbox["Type"]
})
