/** A hang report reads a rank's place from the span of the core's fiber, so that span follows the other fiber's. */
import * as Effect3 from "effect/Effect"
import type * as Fiber3 from "effect/Fiber"
import * as Tracer3 from "effect/Tracer"
import type * as Fiber from "effect4/Fiber"
import { spanToCore } from "./spans.js"

/** The fiber of the core that one of Effect 4's has waited for last. */
export const awaited = new WeakMap<Fiber.Fiber<unknown, unknown>, Fiber3.RuntimeFiber<unknown, unknown>>()

const nowhere = Tracer3.externalSpan({ spanId: "", traceId: "" })

const innermostSpan = (fiber: Fiber.Fiber<unknown, unknown>): Tracer3.AnySpan => {
  const inner = awaited.get(fiber)
  const span = inner?.unsafePoll() === null ? inner.currentSpan : undefined
  return span ?? (fiber.cache.span === undefined ? nowhere : spanToCore(fiber.cache.span))
}

/** `wait` must do nothing but wait for `fiber`. */
export const showingPlace = <A, E>(wait: Effect3.Effect<A, E>, fiber: Fiber.Fiber<unknown, unknown>) =>
  Effect3.withParentSpan(wait, new Proxy(nowhere, { get: (_, key) => Reflect.get(innermostSpan(fiber), key) }))
