import { createHash } from "node:crypto"
import { createReadStream } from "node:fs"
import { resolve } from "node:path"
import { pipeline } from "node:stream/promises"
import * as Effect from "effect/Effect"
import * as Option from "effect/Option"
import * as Stream from "effect/Stream"
import type { Subscriber } from "../../layers/journal/feed.js"
import type { ProcessOptions } from "../../layers/worker-group/spec/options.js"
import type { Journal } from "../../services/Journal.js"

const digestOf = (file: string) =>
  Effect.tryPromise(async (signal) => {
    const hash = createHash("sha256")
    await pipeline(createReadStream(file), hash, { signal })
    return hash.digest("hex")
  }).pipe(Effect.timeout("2 seconds"), Effect.option)

/** People prepare the next experiment in the file of the running one, and a restart then runs that. */
export const warnOfEdits = (
  { cwd = "", program }: Pick<ProcessOptions, "cwd" | "program">,
  { record }: Journal["Type"]
): Subscriber => {
  const script =
    program._tag === "Node"
      ? program.file
      : program._tag === "Python" && program.mode !== "module"
        ? program.target
        : undefined
  let before: string | undefined
  return Stream.runForEach(
    Effect.fnUntraced(function* (entry) {
      if (entry._tag !== "AttemptStarted" || script === undefined) return
      const now = Option.getOrElse(yield* digestOf(resolve(cwd, script)), () => before)
      const message = `${script} was edited while the job ran, so attempt ${entry.attempt} runs other code than the one before`
      if (now !== (before ?? now))
        yield* record({ _tag: "Notice", level: "warning", topic: "script", message, attempt: entry.attempt })
      before = now
    })
  )
}
