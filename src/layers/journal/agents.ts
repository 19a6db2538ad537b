/** The supervisors that use a run folder. Each keeps a claim in `agents/` for as long as it does. */
import { mkdirSync, statSync } from "node:fs"
import * as fs from "node:fs/promises"
import { join } from "node:path"
import * as Effect from "effect/Effect"
import type { RunFolderError } from "../../errors/runFolder.js"
import { type Agent, agentsOf, type ClaimFile, type ClaimFiles } from "../platform/claims.js"
import { namesIn, orNothing, readText, replaceFile } from "../platform/files.js"
import type { FolderQueue } from "../platform/folderQueue.js"
import { reading } from "./runFolder.js"

const folderIn = (directory: string) => join(directory, "agents")

const filesAmong = (folder: string, names: ReadonlyArray<string>) =>
  names.filter((name) => name.endsWith(".json")).map((name) => join(folder, name))

const listFiles = (directory: string): Effect.Effect<ReadonlyArray<ClaimFile>, RunFolderError> => {
  const folder = folderIn(directory)
  const read = (file: string) =>
    orNothing(() => ({ file, text: readText(file), touchedAt: statSync(file).mtimeMs })) ?? []
  return reading(folder, () => filesAmong(folder, namesIn(folder)).flatMap(read))
}

export const listAgents = (directory: string): Effect.Effect<ReadonlyArray<Agent>, RunFolderError> =>
  Effect.flatMap(listFiles(directory), agentsOf)

export const liveAgents = (directory: string): Effect.Effect<ReadonlyArray<Agent>, RunFolderError> =>
  Effect.map(listAgents(directory), (agents) => agents.filter((agent) => agent.alive))

/** The same, for a job that is running. */
export const liveAgentsThrough = (queue: FolderQueue, directory: string): Effect.Effect<ReadonlyArray<Agent>> => {
  const folder = folderIn(directory)
  const list = async () => {
    const found: Array<ClaimFile> = []
    for (const file of filesAmong(folder, await fs.readdir(folder))) {
      const read = async () => ({
        file,
        text: await fs.readFile(file, "utf8"),
        touchedAt: (await fs.stat(file)).mtimeMs
      })
      await read().then(
        (claim) => found.push(claim),
        () => {}
      )
    }
    return found
  }
  return Effect.promise(() => queue.run(folder, list).catch(() => [])).pipe(
    Effect.flatMap(agentsOf),
    Effect.map((agents) => agents.filter((agent) => agent.alive))
  )
}

/** `tolerate` runs a write, and decides which of its errors to pass over. */
export const claimFiles = (
  queue: FolderQueue,
  directory: string,
  tolerate: (write: () => void) => Effect.Effect<void, RunFolderError>
): ClaimFiles<RunFolderError> => ({
  pathOf: (token) => join(folderIn(directory), `${token}.json`),
  list: listFiles(directory),
  write: (file, claim) =>
    tolerate(() => {
      mkdirSync(folderIn(directory), { recursive: true })
      replaceFile(file, `${JSON.stringify(claim)}\n`)
    }),
  touch: (file) =>
    Effect.clockWith((clock) => {
      const touch = () =>
        fs.utimes(file, clock.unsafeCurrentTimeMillis() / 1000, clock.unsafeCurrentTimeMillis() / 1000)
      return Effect.promise(() => queue.run(file, touch).catch(() => {}))
    }),
  remove: (file) =>
    Effect.suspend(() => {
      const removed = queue.run(file, () => fs.rm(file, { force: true })).catch(() => {})
      return queue.settle(
        Effect.promise(() => removed),
        false
      )
    })
})
