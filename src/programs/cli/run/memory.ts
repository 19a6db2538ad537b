import type { EventEmitter } from "node:events"
import * as Effect from "effect/Effect"

/**
 * V8 spends memory on speed that a supervisor has no use for: left alone, it doubles in size over a few hundred
 * restarts, though it holds on to nothing. These keep the heap near its live size and the optimising compiler unloaded.
 */
const flags = ["--semi-space-growth-factor=1", "--optimize-for-size", "--no-opt"]

/** Run it after start-up: under these flags Node's own modules would load without their code cache. */
export const keepMemoryFlat: Effect.Effect<void> = Effect.gen(function* () {
  // A job that is over by then is spared even this.
  yield* Effect.sleep("150 millis")
  const { setFlagsFromString } = yield* Effect.promise(() => import("node:v8"))
  const loader: EventEmitter = process
  loader.emit("regroup:v8-flags")
  for (const flag of flags) setFlagsFromString(flag)
})
