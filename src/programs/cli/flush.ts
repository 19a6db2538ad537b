import type { Writable } from "node:stream"
import * as Effect from "effect/Effect"
import * as Predicate from "effect/Predicate"
import { consoleStreams } from "../../layers/platform/console.js"
import { stopSignal } from "./signals.js"

const streams = () => [consoleStreams().stdout, consoleStreams().stderr]

/** Waits until standard output and standard error have been read: `process.exit` drops what a pipe has not taken. */
export const flushed: Effect.Effect<void> = Effect.suspend(() =>
  Effect.forEach(streams(), (stream) =>
    Effect.async<void>((resume) => void stream.write("", () => resume(Effect.void)))
  )
)

/** `writableLength` moves only when a whole batch is written, which can take a slow reader long. */
const unsent = (stream: Writable) => {
  const handle = Predicate.hasProperty(stream, "_handle") ? stream._handle : undefined
  return `${stream.writableLength} ${Predicate.hasProperty(handle, "writeQueueSize") ? handle.writeQueueSize : ""}`
}

const progress = () => streams().map(unsent).join()

const stalled = Effect.gen(function* () {
  if (stopSignal() !== undefined) return yield* Effect.sleep("2 seconds")
  for (let before = ""; before !== progress(); ) {
    before = progress()
    yield* Effect.sleep("5 seconds")
  }
})

/** A job does not wait for ever on a reader that has stopped reading. The run folder has all of its output. */
export const flushedOrStalled: Effect.Effect<void> = Effect.race(flushed, stalled)
