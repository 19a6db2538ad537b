import * as Cause from "effect/Cause"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as Option from "effect/Option"
import * as Random from "effect/Random"
import * as Stream from "effect/Stream"
import { CheckpointStorage } from "../../../src/layers/checkpoint-store/CheckpointStorage.js"
import { isName, stepOf } from "../../../src/layers/checkpoint-store/format.js"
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
import { Shutdown } from "../../../src/services/Shutdown.js"
import {
  type CheckpointScenario,
  drawCheckpointScenario,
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

const trainer = (world: World, job: number, stoppedAt: Set<number>) => {
  const { scenario, violations } = world
  const resumedAt = new Map<number, number>()
  return Effect.gen(function* () {
    const { attempt, barrier, rank } = yield* Collective
    const checkpoints = yield* Checkpoints
    const who = `job ${job}, attempt ${attempt}, rank ${rank}`
    const latest = Option.getOrUndefined(yield* checkpoints.latest)
    const from = latest?.step ?? 0
    if (from < world.safeStep) violations.push(`${who} resumed from step ${from}, but ${world.safeStep} was committed`)
    if (latest && !(yield* isWhole(world, latest))) violations.push(`${who} was given a torn checkpoint`)
    if ((resumedAt.get(attempt) ?? from) !== from) violations.push(`${who} resumed from another step than its peers`)
    resumedAt.set(attempt, from)

    for (let step = from + 1; step <= scenario.steps; step++) {
      yield* Effect.flatMap(between(1, maxStepMillis), Effect.sleep)
      yield* barrier
      const stop = yield* checkpoints.shouldStop
      if (stop) stoppedAt.add(step)
      if ((stop || step % 2 === 0) && shardsOf(scenario).includes(rank)) {
        yield* checkpoints.save({ step, ranks: scenario.writers }, (folder) =>
          folder.write(`${rank}`, `job ${job} attempt ${attempt} step ${step}`)
        )
        world.safeStep = Math.max(world.safeStep, step)
      }
      if (stop) return
    }
  })
}

const runJob = Effect.fnUntraced(function* (world: World, job: TroubledJob, number: number) {
  const { disk, scenario, transcript, violations } = world
  const clock = yield* Effect.clock
  const began = clock.unsafeCurrentTimeMillis()
  const storage = troubledStorage(disk, job, () => clock.unsafeCurrentTimeMillis() - began)
  const ending = (how: "kill" | "preempt") => (job.end?.how === how ? Effect.sleep(job.end.at) : Effect.never)
  const stoppedAt = new Set<number>()

  const exit = yield* launch(trainer(world, number, stoppedAt), {
    worldSize: scenario.worldSize,
    restart: 3,
    collectiveTimeout: "1 second",
    progressTimeout: "2 seconds",
    checkpoints: { directory, keep: scenario.keep, hashes: true }
  }).pipe(
    Effect.provide([
      Faults.layer(...job.faults),
      MemoryJournal.layer({ write: (entry) => Effect.sync(() => transcript.push(describe(entry))) })
    ]),
    Effect.provideService(CheckpointStorage, storage),
    Effect.provideService(Shutdown, {
      requested: Effect.as(ending("preempt"), "SIGTERM"),
      hurried: Effect.never,
      forwarded: Stream.empty
    }),
    Effect.raceFirst(ending("kill")),
    Effect.exit
  )

  const healthy = job.faults.length === 0 && job.diskFull === undefined
  if (stoppedAt.size > 1) violations.push(`job ${number} stopped at different steps: ${[...stoppedAt]}`)
  if (healthy && Math.max(...stoppedAt) > world.safeStep) violations.push(`job ${number} lost steps to a pre-emption`)
  if (Exit.isFailure(exit) && (Cause.isDie(exit.cause) || (healthy && job.end === undefined))) {
    violations.push(`job ${number} failed: ${Cause.pretty(exit.cause).split("\n", 1)}`)
  }
})

/** Spoils the newest checkpoint, if an intact one comes before it. */
const damage = Effect.fnUntraced(function* (world: World, how: NonNullable<TroubledJob["damage"]>) {
  const { damaged, disk, scenario } = world
  const intact = (yield* disk.list(directory)).filter((name) => isName(name) && !damaged.has(name))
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
 * in the middle of saves, the disk fills up and checkpoints are damaged. It checks that no commit is lost, none is
 * returned torn, all ranks resume and stop at one step, damaged checkpoints are kept and the last job finishes.
 */
export const simulateCheckpoints = (seed: number): Effect.Effect<Simulation> =>
  Effect.gen(function* () {
    const scenario = yield* Effect.withRandom(drawCheckpointScenario, Random.make(seed))
    const disk = makeMemoryStorage()
    const world: World = { scenario, disk, transcript: [], violations: [], safeStep: 0, damaged: new Set() }
    const { transcript, violations } = world
    const jobs = Effect.gen(function* () {
      for (const [number, job] of scenario.jobs.entries()) {
        yield* runJob(world, job, number)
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
