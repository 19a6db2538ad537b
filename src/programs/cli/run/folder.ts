import { randomUUID } from "node:crypto"
import { accessSync, constants, createReadStream, lstatSync, mkdirSync, mkdtempSync, writeFileSync } from "node:fs"
import { readdir, readFile, rm, writeFile } from "node:fs/promises"
import { tmpdir } from "node:os"
import { dirname, join, resolve } from "node:path"
import { finished } from "node:stream/promises"
import * as Effect from "effect/Effect"
import { resultFile } from "../../../layers/journal/result.js"
import { defaultRunsFolder } from "../../../layers/journal/runs.js"
import { codeOf, onDisk } from "../../../layers/platform/files.js"
import { UsageError } from "../exit.js"
import type { Plan } from "./plan.js"

/** `.regroup` in the working folder. It keeps itself out of the user's commits. */
const localRoot = () => {
  const root = resolve(defaultRunsFolder)
  if (mkdirSync(root, { recursive: true }) !== undefined) writeFileSync(join(root, ".gitignore"), "*\n")
  accessSync(root, constants.W_OK | constants.X_OK)
  return root
}

/** Anyone can make a name in the temporary folder first, so one that is not this user's own is passed over. */
const temporaryRoot = () => {
  const uid = process.getuid?.()
  const root = join(tmpdir(), `regroup-runs-${uid}`)
  mkdirSync(root, { recursive: true, mode: 0o700 })
  const found = lstatSync(root)
  return found.isDirectory() && found.uid === uid ? root : mkdtempSync(`${root}-`)
}

/** The absolute path of the run folder. The journal makes the folder itself. */
export const chooseRunDir = (
  { flags: { logDir }, settings: { runDir } }: Plan,
  name: string
): Effect.Effect<string, UsageError> => {
  if (runDir !== undefined) return Effect.sync(() => resolve(runDir))
  if (logDir !== undefined && logDir !== "/dev/null") return Effect.sync(() => resolve(logDir, name))
  const temporary = Effect.try({
    try: temporaryRoot,
    catch: (cause) =>
      new UsageError({ message: `no folder for the run could be made: ${cause}. Name one with --run-dir.` })
  })
  const root = logDir === undefined ? Effect.orElse(Effect.try(localRoot), () => temporary) : temporary
  return Effect.map(root, (folder) => join(folder, name))
}

/** In the nearest folder that exists, since a job that is refused must leave none behind. */
const probeWrite = (folder: string): Promise<void> => {
  const file = join(folder, `.regroup-probe-${randomUUID()}`)
  return writeFile(file, "\n")
    .finally(() => rm(file, { force: true }))
    .catch((cause: unknown) =>
      codeOf(cause) === "ENOENT" && dirname(folder) !== folder ? probeWrite(dirname(folder)) : undefined
    )
}

/**
 * Waits until the folder's file system takes a write, and has given what will be read. Opening the folder holds the event
 * loop, and so would keep a signal from being heard. Any error is left for that to name.
 */
export const awaitFolder = (runDir: string, warn: (message: string) => Effect.Effect<void>): Effect.Effect<void> => {
  const probe = async () => {
    await probeWrite(runDir)
    await readFile(resultFile(runDir)).catch(() => {})
    for (const folder of ["agents", "events"].map((name) => join(runDir, name)))
      for (const name of await readdir(folder).catch(() => []))
        await finished(createReadStream(join(folder, name)).resume())
  }
  const slow = warn(`the file system has not answered for 5 s, at ${runDir}. The job starts when it does.`)
  return Effect.raceFirst(
    Effect.promise(() => onDisk(probe()).catch(() => {})),
    Effect.zipRight(Effect.delay(slow, "5 seconds"), Effect.never)
  )
}
