import { randomBytes } from "node:crypto"
import { readdirSync, readFileSync, renameSync, rmSync, writeFileSync } from "node:fs"
import * as Effect from "effect/Effect"
import * as Predicate from "effect/Predicate"
import { RunFolderError } from "../../errors/runFolder.js"

/*
 * The run folder is read and written synchronously. A line in the page cache takes microseconds, a trip through
 * Node's thread pool takes longer, and what was recorded then survives a SIGKILL.
 */

/** The version of `result.json`, of each journal line and of the agents' claims. */
export const formatVersion = 1

export const refusal = (path: string, reason: string): RunFolderError => new RunFolderError({ ranks: [], path, reason })

export const codeOf = (cause: unknown): unknown => (Predicate.hasProperty(cause, "code") ? cause.code : undefined)

/** A system error without the call and the path that Node adds to it. */
export const describeCause = (cause: unknown): string =>
  cause instanceof Error ? cause.message.replace(/^E\w+: (.*?), .*$/s, "$1") : String(cause)

export const reading = <A>(path: string, read: () => A): Effect.Effect<A, RunFolderError> =>
  Effect.try({
    try: read,
    catch: (cause) =>
      cause instanceof RunFolderError ? cause : refusal(path, `cannot be read: ${describeCause(cause)}`)
  })

/** The refusal for stored data that a later release wrote, if one did. */
export const ifNewer = (path: string, json: unknown): RunFolderError | undefined =>
  Predicate.hasProperty(json, "version") && typeof json.version === "number" && json.version > formatVersion
    ? refusal(
        path,
        `has version ${json.version}, and this Regroup reads version ${formatVersion}. Upgrade Regroup, or use another folder.`
      )
    : undefined

export const unlessMissing = <A>(read: () => A): A | undefined => {
  try {
    return read()
  } catch (cause) {
    if (codeOf(cause) === "ENOENT" || codeOf(cause) === "ENOTDIR") return undefined
    throw cause
  }
}

export const namesIn = (folder: string): ReadonlyArray<string> => unlessMissing(() => readdirSync(folder).sort()) ?? []

/** A file's text, in whichever Unicode form an editor saved it. */
export const readText = (file: string): string => {
  const bytes = readFileSync(file)
  // Without a byte-order mark, UTF-16 shows in the zero byte beside JSON's first character.
  const start = bytes.subarray(0, 2).toString("hex")
  const encoding = /^(fffe|(?!00)..00)$/.test(start)
    ? "utf-16le"
    : /^(feff|00(?!00)..)$/.test(start)
      ? "utf-16be"
      : "utf-8"
  return new TextDecoder(encoding).decode(bytes)
}

/** Readers see the old text or the new, never a part. `flush` also makes it last through a power cut. */
export const replaceFile = (file: string, text: string, flush = false): void => {
  const draft = `${file}.${randomBytes(6).toString("hex")}.tmp`
  try {
    writeFileSync(draft, text, { flush })
    renameSync(draft, file)
  } catch (cause) {
    rmSync(draft, { force: true })
    throw cause
  }
}
