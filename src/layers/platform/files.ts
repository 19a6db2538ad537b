import { randomBytes } from "node:crypto"
import { readdirSync, readFileSync, renameSync, rmSync, writeFileSync } from "node:fs"
import * as Predicate from "effect/Predicate"

/** The code of a system error, such as `ENOENT`. */
export const codeOf = (cause: unknown): unknown => (Predicate.hasProperty(cause, "code") ? cause.code : undefined)

/** A system error without the call and the path that Node adds to it. */
export const describeCause = (cause: unknown): string =>
  cause instanceof Error ? cause.message.replace(/^E\w+: (.*?), .*$/s, "$1") : String(cause)

/** What `read` gives, or nothing if its file does not exist. */
export const unlessMissing = <A>(read: () => A): A | undefined => {
  try {
    return read()
  } catch (cause) {
    if (codeOf(cause) === "ENOENT" || codeOf(cause) === "ENOTDIR") return undefined
    throw cause
  }
}

export const namesIn = (folder: string): ReadonlyArray<string> => unlessMissing(() => readdirSync(folder).sort()) ?? []

/** A UTF-8 file's text. */
export const readText = (file: string): string => new TextDecoder().decode(readFileSync(file))

/** What `read` gives, or nothing if it throws. */
export const orNothing = <A>(read: () => A): A | undefined => {
  try {
    return read()
  } catch {
    return undefined
  }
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
