import * as Chunk3 from "effect/Chunk"
import * as Effect3 from "effect/Effect"
import * as Option3 from "effect/Option"
import * as Stream3 from "effect/Stream"
import * as Cause from "effect4/Cause"
import * as Effect from "effect4/Effect"
import * as Stream from "effect4/Stream"
import { fromCore, scopedFromCore } from "./fromCore.js"
import { scopedToCore, toCore } from "./toCore.js"

export const streamFromCore = <A>(stream: Stream3.Stream<A>): Stream.Stream<A> =>
  Effect.map(scopedFromCore(Stream3.toPull(stream)), (pull) =>
    Effect.matchEffect(fromCore(pull), {
      onSuccess: (chunk) => Effect.succeed([chunk] as const),
      onFailure: () => Cause.done()
    })
  ).pipe(Stream.fromPull, Stream.scoped, Stream.flattenIterable)

export const streamToCore = <A>(stream: Stream.Stream<A>): Stream3.Stream<A> =>
  Effect3.map(scopedToCore(Stream.toPull(stream)), (pull) =>
    Effect3.mapBoth(toCore(pull), { onSuccess: Chunk3.fromIterable, onFailure: () => Option3.none() })
  ).pipe(Stream3.fromPull)
