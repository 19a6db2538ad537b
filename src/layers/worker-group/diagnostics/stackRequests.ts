import { randomBytes } from "node:crypto"
import { mkdirSync } from "node:fs"
import { readFile } from "node:fs/promises"
import { join } from "node:path"
import { setTimeout } from "node:timers/promises"
import * as Effect from "effect/Effect"
import * as Option from "effect/Option"
import * as Schema from "effect/Schema"
import { type Attempt, localShare } from "../../../services/Attempt.js"
import { Inspected } from "../../../services/WorkerGroup.js"
import { namesIn, orNothing, readText, replaceFile, replaceFileLater } from "../../platform/files.js"
import type { FolderQueue } from "../../platform/folderQueue.js"

/*
 * `regroup stacks` and a job's nodes talk through the run folder, so that it works from any machine that shares the
 * folder, such as a cluster's login node, and is open to exactly those who may write there.
 */

const folderIn = (runDir: string) => join(runDir, "stacks")
const requestIn = (runDir: string) => join(folderIn(runDir), "request.json")

const pollMillis = 1000

const formatVersion = 1
const version = Schema.Literal(formatVersion)
const Request = Schema.parseJson(Schema.Struct({ version, id: Schema.String }))

const Look = Schema.Struct({ inspected: Inspected, threads: Schema.optional(Schema.String) })
export type Look = typeof Look.Type

/** One node's ranks. With one-for-one recovery each rank answers `alone`, with the attempt in which it began. */
const Answer = Schema.parseJson(
  Schema.Struct({
    version,
    id: Schema.String,
    attempt: Schema.Int,
    worldSize: Schema.Int,
    looks: Schema.Array(Look),
    alone: Schema.optional(Schema.Boolean)
  })
)
export type Answer = typeof Answer.Type
const decodeAnswer = Schema.decodeUnknownOption(Answer)

/** Until the scope closes, answers each new request with a look at this node's ranks. */
export const answerStackRequests = Effect.fnUntraced(function* (
  queue: FolderQueue,
  runDir: string,
  attempt: Attempt,
  look: Effect.Effect<ReadonlyArray<Look>>
): Effect.fn.Return<never> {
  const file = requestIn(runDir)
  // It polls, because a file system sends no events for another machine's writes.
  const read = () => queue.run(file, () => readFile(file, "utf8")).catch(() => "")
  // No fiber wakes until the file has changed: this is much of what an idle supervisor does.
  const changeFrom = (seen: string) =>
    Effect.promise(async (signal) => {
      for (;;) {
        const text = await setTimeout(pollMillis, undefined, { signal }).then(read)
        if (text !== seen) return text
      }
    })
  // A request that was made before this attempt has been answered or given up, or is about to be made again.
  let text = yield* Effect.promise(read)
  for (;;) {
    text = yield* changeFrom(text)
    const request = Schema.decodeUnknownOption(Request)(text)
    if (Option.isNone(request)) continue
    const alone = attempt.ranks.length < localShare(attempt).size || undefined
    const answer = {
      ...request.value,
      attempt: attempt.number,
      worldSize: attempt.worldSize,
      looks: yield* look,
      alone
    }
    const path = join(folderIn(runDir), `node_${alone ? attempt.ranks[0] : attempt.nodeRank}.json`)
    // On a full disk the command says that this node did not answer.
    yield* Effect.promise(() =>
      queue.run(path, () => replaceFileLater(path, Schema.encodeSync(Answer)(answer))).catch(() => {})
    )
  }
})

/** Throws if the folder cannot be written. */
export const requestStacks = (runDir: string): void => {
  mkdirSync(folderIn(runDir), { recursive: true })
  const id = randomBytes(8).toString("hex")
  replaceFile(requestIn(runDir), Schema.encodeSync(Request)({ version: formatVersion, id }))
}

/** Each node's latest answer, to whichever request. */
export const readAnswers = (runDir: string): ReadonlyArray<Answer> =>
  namesIn(folderIn(runDir))
    .filter((name) => /^node_\d+\.json$/.test(name))
    .flatMap((name) => Option.toArray(decodeAnswer(orNothing(() => readText(join(folderIn(runDir), name))))))
