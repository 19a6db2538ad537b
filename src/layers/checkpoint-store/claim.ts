import * as Clock from "effect/Clock"
import * as Effect from "effect/Effect"
import * as Option from "effect/Option"
import * as Schema from "effect/Schema"
import type { Claim, ClaimFiles } from "../platform/claims.js"
import type { Place } from "./catalog.js"
import { claimPrefix } from "./format.js"
import type { StorageError } from "./storage.js"

const decodeTouch = Schema.decodeUnknownOption(Schema.parseJson(Schema.Struct({ touchedAt: Schema.Number })))

/** The claims of the job that saves in a folder. Each holds the time of its last touch. */
export const claimFiles = ({ directory, storage }: Place): ClaimFiles<StorageError> => {
  const read = (file: string) =>
    Effect.map(storage.read(file), (found) =>
      Option.toArray(found).flatMap((bytes) => {
        const text = new TextDecoder().decode(bytes)
        return Option.toArray(decodeTouch(text)).map(({ touchedAt }) => ({ file, text, touchedAt }))
      })
    )
  const write = Effect.fnUntraced(function* (file: string, claim: Claim) {
    const draft = `${file}.new`
    yield* storage.write(draft, `${JSON.stringify({ ...claim, touchedAt: yield* Clock.currentTimeMillis })}\n`)
    yield* storage.rename(draft, file)
  })
  return {
    pathOf: (token) => `${directory}/${claimPrefix}${token}.json`,
    list: storage.list(directory).pipe(
      Effect.map((names) => names.filter((name) => name.startsWith(claimPrefix) && name.endsWith(".json"))),
      Effect.flatMap((names) => Effect.forEach(names, (name) => read(`${directory}/${name}`))),
      Effect.map((found) => found.flat())
    ),
    write: (file, claim) => Effect.zipRight(storage.makeFolder(directory), write(file, claim)),
    touch: (file, claim) => Effect.ignore(write(file, claim)),
    remove: (file) =>
      Effect.all([storage.remove(`${file}.new`), storage.remove(file)]).pipe(
        Effect.interruptible,
        Effect.timeout("1 second"),
        Effect.isSuccess
      )
  }
}
