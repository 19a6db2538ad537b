import { readFileSync, statSync } from "node:fs"
import { legacyHookDecode } from "@exodus/bytes/encoding-lite.js"
import * as Either from "effect/Either"
import { codeOf, describeCause } from "../platform/files.js"
import { type Fault, fault, limits, parseJson, pending } from "./json.js"

/** The file's text, or undefined if there is no such file. */
export const readIfPresent = (file: string): Either.Either<string | undefined, Fault> => {
  try {
    const stats = statSync(file)
    if (!stats.isFile()) return fault([], "it is not a regular file")
    if (stats.size > limits.bytes) return fault([], `the file is larger than the limit of ${limits.bytes >> 20} MiB`)
    // The Encoding Standard's "decode": UTF-8, unless a byte-order mark says UTF-16.
    return Either.right(legacyHookDecode(readFileSync(file)))
  } catch (cause) {
    return codeOf(cause) === "ENOENT"
      ? Either.right(undefined)
      : fault([], `it cannot be read: ${describeCause(cause)}`)
  }
}

export const readJson = (file: string): Either.Either<unknown, Fault> =>
  Either.flatMap(readIfPresent(file), (text) =>
    text === undefined ? pending([], "there is no such file") : parseJson(text)
  )
