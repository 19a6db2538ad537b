import { basename, dirname } from "node:path"
import * as Effect from "effect/Effect"
import type { CheckpointManagerInitializationError } from "../../../../errors/checkpoint.js"
import { describeResize } from "../../../../errors/format.js"
import { traitsOf } from "../../../../errors/traits.js"
import { type Failed, type Outcome, withNote } from "../../../../services/Attempt.js"
import type { WorkerEvent } from "../../../../services/WorkerGroup.js"
import { unusable, vanished } from "../../../checkpoint-store/catalog.js"
import { asideFolder, type Entry, stepOf } from "../../../checkpoint-store/format.js"
import { type Resumed, resume, writeStreak } from "../../../checkpoint-store/resume.js"
import { describeAgent } from "../../../platform/claims.js"
import type { RankState } from "../../engine/ranks.js"
import type { Rule } from "../../engine/rule.js"
import { backgroundOrEnd, type Folder } from "./folder.js"

/** A folder that has stopped answering must not hold up the verdict. */
const countingLimit = "2 seconds"

type Known = Extract<WorkerEvent, { _tag: "CheckpointKnown" }>

export interface Resuming extends Rule {
  readonly conclude: NonNullable<Rule["conclude"]>
  /** The newest intact checkpoint that is a snapshot. */
  readonly newestSnapshot: Effect.Effect<Resumed | undefined, CheckpointManagerInitializationError>
  /** The step of the checkpoint that the attempt went on from. */
  readonly originStep: () => number | undefined
  /** The attempt goes on from this checkpoint, or from none, so its failure counts against that. */
  readonly adopt: (resumed: Resumed | undefined) => Effect.Effect<void>
}

/** Whether what the attempt resumed from could be the cause of its end. */
export const countsTowardRollback = (outcome: Outcome): outcome is Failed =>
  outcome._tag === "Failed" && outcome.retry !== "free" && !traitsOf(outcome.error).sparesCheckpoint

export const withRollbackNote = (outcome: Failed, failures: number, from: string): Failed => {
  const note = `${failures} attempts in a row have failed from ${from} without saving a newer one. If it is at fault, --rollback-after ${failures} (rollbackAfter) sets it aside.`
  return withNote(outcome, note)
}

/**
 * Tells each rank where to resume, and counts the attempts that fail from there. `unanswered` holds the questions
 * of ranks that may outlive the attempt.
 */
export const resuming = (folder: Folder, unanswered: WeakMap<RankState, number>): Resuming => {
  const { options, place, watch } = folder
  const attempt = watch.attempt.number
  const asked = new Set<number>()
  let waiting: Array<{ readonly from: RankState; readonly id: number }> | undefined
  /** The nodes' last checkpoints, by path. */
  const known = new Map<string, Known>()
  /** The checkpoints of which the user has been told why they are passed over. */
  const explained = new Set<string>()
  /** Another job saves here, so this one changes nothing. */
  let onlyReads = false
  let found: { readonly resumed: Resumed | undefined } | undefined

  let origin: Resumed | undefined

  // A lone writer can commit before a slow rank has learnt where to resume.
  folder.spared = () => {
    const slow = watch.ranks.some(({ exit, rank }) => !asked.has(rank) && !folder.committers.has(rank) && !exit)
    return slow ? found?.resumed?.entry.name : undefined
  }

  const about = (name: string, parent = place.directory) => ({ attempt, step: stepOf(name), path: `${parent}/${name}` })

  const look = Effect.fnUntraced(
    function* (onlySnapshots: boolean) {
      const rival = yield* folder.rival
      if (rival !== undefined) {
        onlyReads = true
        yield* folder.warn(
          `another job is saving in ${place.directory} (${describeAgent(rival)}). This one can read its checkpoints, and cannot save.`
        )
      }
      return yield* resume(place, {
        onlySnapshots,
        onlyReads,
        rollbackAfter: options.rollbackAfter,
        onSkip: (name, { message: reason, passing }) => {
          explained.add(name)
          if (!passing) folder.damaged.set(name, reason)
          return watch.record({ _tag: "CheckpointSkipped", ...about(name), reason })
        },
        onSetAside: (name, failures, diverged) => {
          explained.add(name)
          return watch.record({
            _tag: "CheckpointSetAside",
            ...about(name, `${place.directory}/${asideFolder}`),
            failures,
            ...(diverged && { diverged })
          })
        }
      })
    },
    (looking) => Effect.zipLeft(folder.exclusive(looking), folder.makeWitness)
  )

  const adopt = Effect.fnUntraced(function* (resumed: Resumed | undefined) {
    const isNews = resumed?.entry.name !== origin?.entry.name
    origin = resumed
    if (resumed === undefined || !isNews || folder.latest !== undefined) return
    yield* watch.record({ _tag: "CheckpointResumed", ...about(resumed.entry.name) })
    yield* folder.reached(resumed.entry)
    // Within a run, the attempts' own sizes are compared.
    const [saved, now] = [resumed.manifest.worldSize, watch.attempt.worldSize]
    if (attempt === 0 && saved !== undefined && saved !== now)
      yield* watch.warn("world-size", describeResize(saved, now))
  })

  /** Compares what was found with what a node remembers. It gives false if the job cannot go on. */
  const accountFor = ({ own, path, step }: Known, resumed: Resumed | undefined): Effect.Effect<boolean> => {
    const name = basename(path)
    const from = resumed && stepOf(resumed.entry.name)
    const isHere = dirname(path) === place.directory
    if (explained.has(name) || (from ?? -1) >= step) return Effect.succeed(true)
    explained.add(name)
    if (from === undefined && own && isHere)
      return Effect.as(watch.fail(vanished(place, step), { retry: "never" }), false)
    const start = from === undefined ? "starts from nothing" : `resumes from step ${from}`
    const where = isHere ? `is gone from` : `was in ${dirname(path)}, and is not in`
    return Effect.as(
      folder.warn(`the checkpoint of step ${step} ${where} ${place.directory}, so the job ${start}`),
      true
    )
  }

  const answer = (from: RankState, id: number) => {
    const { rank } = from
    unanswered.delete(from)
    const first = !asked.has(rank) && !folder.committers.has(rank)
    const entry: Entry | undefined = (first ? undefined : folder.latest) ?? found?.resumed?.entry
    const { worldSize } = (entry === folder.latest ? watch.attempt : found?.resumed?.manifest) ?? {}
    const checkpoint = entry === undefined ? null : { ...folder.infoOf(entry), worldSize }
    asked.add(rank)
    return watch.send([rank], { _tag: "CheckpointFound", id, checkpoint, witness: folder.witnessFor(rank) })
  }

  const begin = Effect.fnUntraced(function* (resumed: Resumed | undefined) {
    if (!(yield* Effect.every(known.values(), (last) => accountFor(last, resumed)))) return
    found = { resumed }
    if (folder.snapshots === undefined) yield* adopt(resumed)
    for (const { from, id } of waiting ?? []) yield* answer(from, id)
  })

  const count = (name: string, failures: number) =>
    writeStreak(place, name, failures).pipe(
      Effect.interruptible,
      Effect.timeout(countingLimit),
      Effect.catchAll((error) => folder.warn(`the count of failures from ${name} was not stored: ${error.message}`))
    )

  const conclude = Effect.fnUntraced(function* (outcome: Outcome) {
    const resumed = origin
    if (resumed === undefined || onlyReads) return outcome
    const { name } = resumed.entry
    if (folder.latest !== undefined || folder.snapshots?.advanced || outcome._tag === "Succeeded") {
      if (resumed.failures > 0) yield* count(name, 0)
      return outcome
    }
    // On a full disk every attempt fails at its first save, and good checkpoints would be set aside one by one.
    if (folder.lastFailure !== undefined || !countsTowardRollback(outcome)) return outcome
    const failures = resumed.failures + 1
    yield* count(name, failures)
    if (failures < 2 || options.rollbackAfter !== undefined) return outcome
    return withRollbackNote(outcome, failures, `the checkpoint of step ${stepOf(name)} (${name})`)
  })

  const find = (from: RankState, id: number) => {
    if (found !== undefined) return answer(from, id)
    unanswered.set(from, id)
    if (waiting !== undefined) return Effect.succeed(waiting.push({ from, id }))
    waiting = [{ from, id }]
    return backgroundOrEnd(folder, look(false), begin)
  }
  for (const from of watch.ranks) {
    const id = unanswered.get(from)
    if (id !== undefined)
      watch.alarm(
        `find for ${from.rank}`,
        watch.now(),
        Effect.suspend(() => find(from, id))
      )
  }

  return {
    said: {
      FindCheckpoint: ({ id }, from) => find(from, id),
      FolderUnseen: (_, { host, rank }) => {
        const leader = watch.attempt.nodes[watch.attempt.nodeRank]?.host
        const reason = `the nodes do not share the folder: rank ${rank} on ${host} cannot see what ${leader} wrote there`
        const remedy = "Point --checkpoint-dir at a file system that every node mounts under the same path."
        return watch.fail(unusable(place, reason, remedy), { retry: "never" })
      }
    },
    on: {
      CheckpointKnown: (last) => {
        if (!known.get(last.path)?.own) known.set(last.path, last)
        return found === undefined ? Effect.void : Effect.asVoid(accountFor(last, found.resumed))
      }
    },
    conclude,
    newestSnapshot: look(true),
    originStep: () => origin?.manifest.step,
    adopt
  }
}
