import * as Deferred from "effect/Deferred"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"

/** The work that a backend has in hand. It is plain synchronous code, for Node's callbacks. */
export const makeBacklog = () => {
  const open = new Map<number, { readonly settle: Settle; readonly ended: Effect.Effect<unknown> }>()
  let count = 0
  /** As on a real device, a failure shows at the next synchronize. */
  let firstFailure: string | undefined

  return {
    size: () => open.size,
    add: <A>(outcome: Deferred.Deferred<A, string>): number => {
      // The value comes back untyped from the very kernel whose type gave `A`.
      const settle: Settle = (exit) => Deferred.unsafeDone(outcome, exit as Exit.Exit<A, string>)
      open.set(++count, { settle, ended: Effect.exit(outcome) })
      return count
    },
    /** The answer for work that was dropped is ignored. */
    settle: (id: number, answer: { readonly value: unknown } | { readonly failure: string }): void => {
      const work = open.get(id)
      if (work === undefined) return
      open.delete(id)
      if ("failure" in answer) firstFailure ??= answer.failure
      work.settle("failure" in answer ? Exit.fail(answer.failure) : Exit.succeed(answer.value))
    },
    drop: (reason: string, { remember }: { readonly remember: boolean }): void => {
      const dropped = [...open.values()]
      open.clear()
      firstFailure = remember ? (firstFailure ?? reason) : undefined
      for (const work of dropped) work.settle(Exit.fail(reason))
    },
    drain: Effect.gen(function* () {
      for (const work of [...open.values()]) yield* work.ended
      const failure = firstFailure
      firstFailure = undefined
      if (failure !== undefined) return yield* Effect.fail(failure)
    })
  }
}

type Settle = (exit: Exit.Exit<unknown, string>) => void
