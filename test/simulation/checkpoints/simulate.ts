import * as Cause from "effect/Cause"
import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import * as Exit from "effect/Exit"
import * as Option from "effect/Option"
import * as Random from "effect/Random"
import * as Stream from "effect/Stream"
import { CheckpointStorage } from "../../../src/layers/checkpoint-store/CheckpointStorage.js"
import { verify } from "../../../src/layers/checkpoint-store/catalog.js"
import { claimPrefix, isName, stepOf } from "../../../src/layers/checkpoint-store/format.js"
import { makeMemoryStorage } from "../../../src/layers/checkpoint-store/memoryStorage.js"
import type { Storage } from "../../../src/layers/checkpoint-store/storage.js"
import * as MemoryJournal from "../../../src/layers/journal/MemoryJournal.js"
import { launch } from "../../../src/programs/launch.js"
import * as Faults from "../../../src/programs/testing/Faults.js"
import { between } from "../../../src/programs/testing/scenario.js"
import { describe, type Simulation } from "../../../src/programs/testing/simulate.js"
import { runVirtually } from "../../../src/programs/testing/virtualTime.js"
import { type Checkpoint, Checkpoints } from "../../../src/services/Checkpoints.js"
import { Collective } from "../../../src/services/Collective.js"
import type { JournalEntry } from "../../../src/services/Journal.js"
import { Shutdown } from "../../../src/services/Shutdown.js"
import {
  type CheckpointScenario,
  drawCheckpointScenario,
  type Mishap,
  maxStepMillis,
  type TroubledJob,
  troubledStorage
} from "./scenario.js"

const directory = "/checkpoints"

/** What lasts from job to job. */
interface World {
  readonly scenario: CheckpointScenario
  readonly disk: Storage
  readonly transcript: Array<string>
  readonly violations: Array<string>
  /** The newest step that a writer was told is saved, and that has not been damaged since. */
  safeStep: number
  readonly damaged: Set<string>
  /** The running jobs that have saved. */
  readonly savers: Set<Progress>
}

const shardsOf = ({ worldSize, writers }: CheckpointScenario) =>
  writers ?? Array.from({ length: worldSize }, (_, rank) => rank)

/** A checkpoint is whole if it has each writer's shard of its step, all from one attempt. */
const isWhole = ({ disk, scenario }: World, { path, step }: Checkpoint) =>
  Effect.forEach(shardsOf(scenario), (rank) => Effect.flatten(disk.read(`${path}/${rank}`))).pipe(
    Effect.map((shards) => new Set(shards.map((bytes) => new TextDecoder().decode(bytes)))),
    Effect.map((texts) => texts.size === 1 && [...texts].every((text) => text.endsWith(` step ${step}`))),
    Effect.orElseSucceed(() => false)
  )

/** What one job has done so far. */
interface Progress {
  readonly name: string
  readonly mishap: Mishap | undefined
  readonly now: () => number
  readonly stoppedAt: Set<number>
  /** The last step that it resumed from, or was told is saved. */
  reached: number
}

const trainer = (world: World, job: Progress) => {
  const { scenario, violations } = world
  const resumedAt = new Map<number, number>()
  const isUnder = (tag: Mishap["_tag"]) => job.mishap?._tag === tag && job.now() >= job.mishap.from
  return Effect.gen(function* () {
    const { attempt, barrier, rank } = yield* Collective
    const checkpoints = yield* Checkpoints
    const who = `${job.name}, attempt ${attempt}, rank ${rank}`
    const latest = Option.getOrUndefined(yield* checkpoints.latest)
    const from = latest?.step ?? 0
    // A job that finds no folder at its start cannot know of the earlier ones, and one that only reads may be overtaken.
    const onItsOwn = isUnder("Vanish") || (job.mishap?._tag === "Rival" && !world.savers.has(job))
    const floor = onItsOwn ? job.reached : world.safeStep
    if (from < floor) violations.push(`${who} resumed from step ${from}, but ${floor} was committed`)
    if (latest && !onItsOwn && !(yield* isWhole(world, latest))) violations.push(`${who} was given a torn checkpoint`)
    if ((resumedAt.get(attempt) ?? from) !== from) violations.push(`${who} resumed from another step than its peers`)
    resumedAt.set(attempt, from)
    job.reached = Math.max(job.reached, from)

    for (let step = from + 1; step <= scenario.steps; step++) {
      yield* Effect.flatMap(between(1, maxStepMillis), Effect.sleep)
      yield* barrier
      const stop = yield* checkpoints.shouldStop
      if (stop) job.stoppedAt.add(step)
      if ((stop || step % 2 === 0) && shardsOf(scenario).includes(rank)) {
        const empty = job.mishap?._tag === "EmptySaves" && from > 0
        const metrics = { loss: isUnder("NaNSaves") ? Number.NaN : 1 }
        yield* checkpoints.save({ step, metrics, ranks: scenario.writers }, (folder) =>
          empty ? Effect.void : folder.write(`${rank}`, `${job.name} attempt ${attempt} step ${step}`)
        )
        if (world.savers.add(job).size > 1) violations.push(`${who} saved while another job did`)
        if (!empty) job.reached = Math.max(job.reached, step)
        if (!empty && !isUnder("Vanish")) world.safeStep = job.reached
      }
      if (stop) return
    }
  })
}

const gracePeriod = 2000
/** What a job may take beyond it. */
const leavingMillis = 5000

const runJob = Effect.fnUntraced(function* (world: World, job: TroubledJob, name: string) {
  const { disk, scenario, transcript, violations } = world
  const { mishap } = job
  const clock = yield* Effect.clock
  const began = clock.unsafeCurrentTimeMillis()
  const now = () => clock.unsafeCurrentTimeMillis() - began
  const ending = (how: "kill" | "preempt") => (job.end?.how === how ? Effect.sleep(job.end.at) : Effect.never)
  const progress: Progress = { name, mishap, now, stoppedAt: new Set(), reached: 0 }
  const ranksAreHealthy = job.faults.length === 0 && job.diskFull === undefined

  const hear = (entry: JournalEntry) => {
    transcript.push(describe(entry))
    if (entry._tag === "CheckpointSkipped" && /ESTALE/.test(entry.reason))
      violations.push(`${name} took a passing error for damage`)
    const outcome = entry._tag === "AttemptDecided" ? entry.verdict.outcome : undefined
    if (ranksAreHealthy && mishap?._tag === "Stall" && outcome?._tag === "Failed" && outcome.error.ranks.length > 0) {
      violations.push(`${name} blamed a rank for a stalled disk: ${outcome.error.message}`)
    }
  }
  const exit = yield* launch(trainer(world, progress), {
    worldSize: scenario.worldSize,
    restart: 3,
    collectiveTimeout: "1 second",
    progressTimeout: "2 seconds",
    shutdownTimeout: gracePeriod,
    checkpoints: { directory, keep: scenario.keep, hashes: true }
  }).pipe(
    Effect.provide([
      Faults.layer(...job.faults),
      MemoryJournal.layer({ write: (entry) => Effect.sync(() => hear(entry)) })
    ]),
    Effect.provideService(CheckpointStorage, troubledStorage(disk, job, now)),
    Effect.provideService(Shutdown, {
      requested: Effect.as(ending("preempt"), "SIGTERM"),
      hurried: Effect.never,
      forwarded: Stream.empty
    }),
    Effect.raceFirst(ending("kill")),
    Effect.exit
  )
  world.savers.delete(progress)

  const { stoppedAt } = progress
  const healthy = ranksAreHealthy && (mishap === undefined || mishap._tag === "NaNSaves")
  if (stoppedAt.size > 1) violations.push(`${name} stopped at different steps: ${[...stoppedAt]}`)
  if (healthy && Math.max(...stoppedAt) > world.safeStep) violations.push(`${name} lost steps to a pre-emption`)
  if (job.end !== undefined && now() > job.end.at + gracePeriod + leavingMillis)
    violations.push(`${name} outlasted its grace period`)
  if (Exit.isFailure(exit) && (Cause.isDie(exit.cause) || (healthy && job.end === undefined))) {
    violations.push(`${name} failed: ${Cause.pretty(exit.cause).split("\n", 1)}`)
  }
})

/** Whether the folder has a checkpoint with all its files, and a finite loss. */
const hasGood = Effect.fnUntraced(function* (world: World) {
  const place = { storage: world.disk, directory }
  for (const name of (yield* world.disk.list(directory)).filter(isName)) {
    const manifest = Either.getOrUndefined(yield* verify(place, name, "hashes"))
    if (manifest?.files.length && Number.isFinite(manifest.metrics.loss)) return true
  }
  return false
})

/** A folder that vanishes is brought back after the job, in the place of any new one. */
const runWithMishap = Effect.fnUntraced(function* (world: World, job: TroubledJob, name: string) {
  const { disk, violations } = world
  const hadGood = yield* hasGood(world)
  const away = "/away"
  const run = runJob(world, job, name)
  if (job.mishap?._tag === "Rival") {
    yield* Effect.all([run, Effect.delay(runJob(world, job, `the rival of ${name}`), job.mishap.from)], {
      concurrency: 2
    })
  } else if (job.mishap?._tag === "Vanish") {
    const vanish = Effect.zipRight(disk.makeFolder(directory), disk.rename(directory, away))
    yield* Effect.all([run, Effect.delay(vanish, job.mishap.from)], { concurrency: 2 })
    yield* Effect.zipRight(disk.remove(directory), disk.rename(away, directory))
    // All simulated jobs are one process, so the claim that left with the folder would seem alive.
    for (const claim of (yield* disk.list(directory)).filter((name) => name.startsWith(claimPrefix)))
      yield* disk.remove(`${directory}/${claim}`)
  } else yield* run
  if (hadGood && !(yield* hasGood(world))) violations.push(`${name} deleted the last good checkpoint`)
})

/** Spoils the newest checkpoint, if an intact one comes before it. */
const damage = Effect.fnUntraced(function* (world: World, how: NonNullable<TroubledJob["damage"]>) {
  const { damaged, disk, scenario } = world
  const names = (yield* disk.list(directory)).filter((name) => isName(name) && !damaged.has(name))
  const intact = yield* Effect.filter(names, (name) => disk.exists(`${directory}/${name}/${shardsOf(scenario)[0]}`))
  const [newest, before] = intact.sort().reverse()
  if (newest === undefined || before === undefined) return
  const file = `${directory}/${newest}/${shardsOf(scenario)[0]}`
  const bytes = Option.getOrThrow(yield* disk.read(file))
  yield* how === "remove" ? disk.remove(file) : disk.write(file, how === "flip" ? bytes.reverse() : bytes.slice(1))
  damaged.add(newest)
  world.safeStep = stepOf(before)
  world.transcript.push(`${newest} is damaged: ${how}`)
})

/**
 * Like `simulate`, for jobs that follow one another in one checkpoint folder, while ranks and supervisors are killed
 * in the middle of saves, checkpoints are damaged, and the disk is full, slow, read-only, gone or shared. It checks that
 * no commit is lost, none is returned torn, one job saves at a time, a good checkpoint remains, no rank is blamed for a
 * stall, all ranks resume and stop at one step, a stop ends a job in time, and the last job finishes.
 */
export const simulateCheckpoints = (seed: number): Effect.Effect<Simulation> =>
  Effect.gen(function* () {
    const scenario = yield* Effect.withRandom(drawCheckpointScenario, Random.make(seed))
    const disk = makeMemoryStorage()
    const world: World = {
      scenario,
      disk,
      transcript: [],
      violations: [],
      safeStep: 0,
      damaged: new Set(),
      savers: new Set()
    }
    const { transcript, violations } = world
    const jobs = Effect.gen(function* () {
      for (const [number, job] of scenario.jobs.entries()) {
        yield* runWithMishap(world, job, `job ${number}`)
        if (job.damage !== undefined) yield* damage(world, job.damage)
      }
      for (const name of world.damaged) {
        if (!(yield* disk.exists(`${directory}/${name}`))) violations.push(`the damaged ${name} was deleted`)
      }
    })
    const { exit, leftFibers, leftTimers } = yield* runVirtually(jobs, seed, "1 hour")
    if (exit === undefined) violations.push("a job never ended")
    else if (Exit.isFailure(exit)) violations.push(`the simulation failed: ${Cause.pretty(exit.cause)}`)
    else if (leftFibers + leftTimers > 0) violations.push(`${leftFibers} fibers and ${leftTimers} timers were left`)
    return { transcript, violations }
  })
