import { randomBytes } from "node:crypto"
import { linkSync, mkdirSync, rmSync, statSync, writeFileSync } from "node:fs"
import { homedir } from "node:os"
import { dirname, isAbsolute, join } from "node:path"
import * as Config from "effect/Config"
import * as Effect from "effect/Effect"
import { RendezvousRefusedError } from "../../errors/cluster.js"
import { codeOf, readText } from "../platform/files.js"

export interface Secret {
  readonly value: string
  /** Where it came from, for the advice on a mismatch. */
  readonly source: string
}

/** White space around a secret, such as a line end, is no part of it. */
const variable = (name: string) =>
  Config.string(name).pipe(
    Effect.map((text) => text.trim()),
    Effect.orElseSucceed(() => "")
  )

/** Empty if it is not set. */
export const tokenVariable: Effect.Effect<string> = variable("REGROUP_TOKEN")

/** A link makes the file appear whole, and only once, even when many nodes start together in a shared home. */
const create = (file: string) => {
  const draft = `${file}.${randomBytes(6).toString("hex")}`
  mkdirSync(dirname(file), { recursive: true, mode: 0o700 })
  writeFileSync(draft, `${randomBytes(32).toString("hex")}\n`, { mode: 0o600, flag: "wx", flush: true })
  try {
    linkSync(draft, file)
  } catch (error) {
    if (codeOf(error) !== "EEXIST") throw error
  } finally {
    rmSync(draft, { force: true })
  }
}

/** `REGROUP_TOKEN`, else a private file in the user's config folder, which is made if need be. */
export const findSecret: Effect.Effect<Secret, RendezvousRefusedError> = Effect.gen(function* () {
  const token = yield* tokenVariable
  if (token !== "") return { value: token, source: "REGROUP_TOKEN" }

  const refused = (fault: string) =>
    new RendezvousRefusedError({
      ranks: [],
      reason: `${fault}. Or set REGROUP_TOKEN to one secret on every node, or give --no-auth`
    })
  const configHome = yield* variable("XDG_CONFIG_HOME")
  const { file, mode, value } = yield* Effect.try({
    try: () => {
      const file = join(isAbsolute(configHome) ? configHome : join(homedir(), ".config"), "regroup", "token")
      if (statSync(file, { throwIfNoEntry: false }) === undefined) create(file)
      return { file, mode: statSync(file).mode, value: readText(file).trim() }
    },
    catch: (error) =>
      refused(
        `its secret file cannot be made or read (${error instanceof Error ? error.message : error}). Make the config folder writable`
      )
  })
  if (value === "") return yield* refused(`its secret file ${file} is empty. Remove it`)
  if ((mode & 0o077) !== 0) return yield* refused(`other users can read its secret file. Run: chmod 600 ${file}`)
  return { value, source: file }
})
