import * as Cause from "effect/Cause"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as Fiber from "effect/Fiber"

/**
 * Runs an effect in a fiber of its own, which is awaited but not joined. A fiber keeps the context of each one that it
 * has joined or raced, and this spares the caller's. The effect's races also work where the caller is uninterruptible.
 */
export const apart = <A, E, R>(effect: Effect.Effect<A, E, R>): Effect.Effect<A, E, R> =>
  Effect.acquireUseRelease(
    Effect.fork(Effect.interruptible(effect)),
    (fiber) => Effect.flatten(Fiber.await(fiber)),
    (fiber, awaited) =>
      Exit.isInterrupted(awaited) ? Effect.flatMap(Fiber.interrupt(fiber), keepDefects) : Effect.void
  )

const keepDefects = <A, E>(exit: Exit.Exit<A, E>) =>
  Exit.isFailure(exit) && Cause.isDie(exit.cause) ? Effect.failCause(Cause.stripFailures(exit.cause)) : Effect.void
