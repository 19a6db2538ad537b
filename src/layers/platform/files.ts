import { randomBytes } from "node:crypto"
import { existsSync, mkdirSync, readdirSync, readFileSync, renameSync, rmSync, writeFileSync } from "node:fs"
import * as fs from "node:fs/promises"
import { dirname, resolve } from "node:path"
import * as Predicate from "effect/Predicate"
import * as Schedule from "effect/Schedule"

/** The code of a system error, such as `ENOENT`. */
export const codeOf = (cause: unknown): unknown => (Predicate.hasProperty(cause, "code") ? cause.code : undefined)

/** These say something of the path itself. Any other code may be the file system's or the machine's. */
const lasting: ReadonlySet<unknown> = new Set([
  "ENOENT",
  "ENOTDIR",
  "EISDIR",
  "EACCES",
  "EPERM",
  "ELOOP",
  "ENAMETOOLONG"
])

/** Whether a system error may not happen again, as when a network file system has lost its server. */
export const isPassing = (cause: unknown): boolean =>
  /^E[A-Z]+$/.test(String(codeOf(cause))) && !lasting.has(codeOf(cause))

/** For a read that meets such an error: about 13 s in all. */
export const readRetries = Schedule.intersect(Schedule.exponential(100), Schedule.recurs(7))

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

/** The same, without holding the event loop. */
export const replaceFileLater = async (file: string, text: string, flush = false): Promise<void> => {
  const draft = `${file}.${randomBytes(6).toString("hex")}.tmp`
  try {
    await fs.writeFile(draft, text, { flush })
    await fs.rename(draft, file)
  } catch (cause) {
    await fs.rm(draft, { force: true })
    throw cause
  }
}

/** The folder and its parents, the outermost first. */
const lineageOf = (folder: string): ReadonlyArray<string> =>
  dirname(folder) === folder ? [] : [...lineageOf(dirname(folder)), folder]

/** Makes missing parents too. Node calls most errors ENOENT here, even a read-only disk, so the true one is sought. */
export const makeFolders = (folder: string): Promise<unknown> =>
  fs.mkdir(folder, { recursive: true }).catch(async (cause: unknown) => {
    if (codeOf(cause) !== "ENOENT") throw cause
    for (const path of lineageOf(resolve(folder))) await fs.access(path).catch(() => fs.mkdir(path))
  })

/** The same, at once. */
export const makeFoldersNow = (folder: string): void => {
  try {
    mkdirSync(folder, { recursive: true })
  } catch (cause) {
    if (codeOf(cause) !== "ENOENT") throw cause
    for (const path of lineageOf(resolve(folder))) if (!existsSync(path)) mkdirSync(path)
  }
}

let calls = 0

/** Counts a call of the file system while it lasts. */
export const onDisk = <A>(call: Promise<A>): Promise<A> => {
  calls++
  return call.finally(() => calls--)
}

/** Node cannot exit while one of its threads is in such a call. */
export const isDiskBusy = (): boolean => calls > 0
