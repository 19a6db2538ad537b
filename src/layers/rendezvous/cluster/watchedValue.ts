import * as Deferred from "effect/Deferred"
import * as Effect from "effect/Effect"
import * as FiberId from "effect/FiberId"

/**
 * A value whose changes can be awaited. Unlike a `SubscriptionRef`, it is read synchronously, and a waiter skips to the
 * latest value.
 */
export class WatchedValue<A> {
  private change = Deferred.unsafeMake<void>(FiberId.none)
  private current: A

  constructor(initial: A) {
    this.current = initial
  }

  get value(): A {
    return this.current
  }

  set(value: A): void {
    const waiting = this.change
    this.current = value
    this.change = Deferred.unsafeMake<void>(FiberId.none)
    Deferred.unsafeDone(waiting, Effect.void)
  }

  /** Succeeds at the first `set` after this call, even if that comes before the effect runs. */
  changed(): Effect.Effect<void> {
    return Deferred.await(this.change)
  }

  /** Waits until `look` gives something other than `undefined` or `false`, and succeeds with that. */
  until<B>(look: (value: A) => B | undefined | false): Effect.Effect<B> {
    return Effect.suspend(() => {
      const seen = look(this.current)
      return seen === undefined || seen === false
        ? Effect.zipRight(this.changed(), this.until(look))
        : Effect.succeed(seen)
    })
  }
}
