import fs from "node:fs"
import * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"

/**
 * Gives an effect that waits for the file's next change, or for its creation. It polls, because a file system sends no
 * events for another machine's writes. libuv does that without waking JavaScript.
 */
export const watchFile = Effect.fnUntraced(function* (
  file: string,
  pollMillis: number
): Effect.fn.Return<Effect.Effect<void>, never, Scope.Scope> {
  const changed = yield* Effect.makeLatch()
  const onChange = () => changed.unsafeOpen()
  yield* Effect.acquireRelease(
    Effect.sync(() => fs.watchFile(file, { interval: pollMillis, persistent: false }, onChange)),
    () => Effect.sync(() => fs.unwatchFile(file, onChange))
  )
  return Effect.zipRight(changed.await, changed.close)
})
