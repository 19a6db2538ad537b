import { deserialize } from "node:v8"
import { Cause, Duration, Effect, Exit, Random, Schema } from "effect"
import { readCatalog } from "../../src/layers/checkpoint-store/catalog.js"
import { stepOf } from "../../src/layers/checkpoint-store/format.js"
import { makeMemoryStorage, memoryFolder } from "../../src/layers/checkpoint-store/memoryStorage.js"
import { aroundEach, type Storage } from "../../src/layers/checkpoint-store/storage.js"
import { between, chance, oneOf } from "../../src/programs/testing/scenario.js"
import { describe, type Simulation } from "../../src/programs/testing/simulate.js"
import { runVirtually } from "../../src/programs/testing/virtualTime.js"
import { Collective } from "../../src/services/Collective.js"
import { Snapshots } from "../../src/services/Snapshots.js"
import { hostName, type NodeObservation, runNodes } from "./nodes/run.js"
import { drawNodeScenario, type NodeScenario } from "./nodes/scenario.js"

const count = 16
const State = Schema.Struct({ step: Schema.Int, owner: Schema.Int, values: Schema.instanceOf(Float64Array) })
type State = typeof State.Type

export interface SnapshotScenario extends NodeScenario {
  readonly replicated: boolean
  readonly elements: number
  readonly persistEvery: number
  /** How long each call of the disk takes. */
  readonly diskMillis: number
}

const draw = Effect.gen(function* () {
  const nodes = yield* drawNodeScenario
  const replicated = yield* chance(0.6)
  const crashes = yield* Effect.replicateEffect(
    Effect.all({ at: between(0, 80_000), node: between(0, nodes.starts.length - 1) }),
    yield* between(0, 2)
  )
  return {
    ...nodes,
    // A state of each rank's own goes on only at the same size.
    ...(!replicated && { minNodes: nodes.maxNodes, starts: nodes.starts.map((start) => ({ ...start, workers: 2 })) }),
    faults: [...nodes.faults, ...crashes.map((crash) => ({ _tag: "CrashRank" as const, ...crash }))],
    replicated,
    elements: (yield* chance(0.05)) ? 300_000 : 4,
    persistEvery: yield* oneOf(1, 20_000, 600_000),
    diskMillis: yield* oneOf(0, 0, 20, 300)
  } satisfies SnapshotScenario
})

const isRight = ({ owner, step, values }: State, expected: { step: number; owner: number }) =>
  step === expected.step && owner === expected.owner && values.every((value) => value === 1000 * step + owner)

/** Every stored snapshot must hold the state of its step. It gives the step of the newest. */
const checkStored = Effect.fnUntraced(function* (storage: Storage, violations: Array<string>) {
  const { entries } = yield* readCatalog({ storage, directory: memoryFolder })
  for (const { name } of entries) {
    const files = (yield* storage.walk(`${memoryFolder}/${name}`)).filter((it) => it.path.endsWith(".bin") && it.size)
    if (files.length === 0) violations.push(`${name} holds no state`)
    for (const { path } of files) {
      const state = deserialize(yield* Effect.flatten(storage.read(`${memoryFolder}/${name}/${path}`)))
      const owner = Number(/^rank-(\d+)/.exec(path)?.[1] ?? -1)
      if (!isRight(state, { step: stepOf(name), owner })) violations.push(`${name}/${path} is wrong`)
    }
  }
  return stepOf(entries.at(-1)?.name ?? "") || 0
}, Effect.orDie)

export const playSnapshots = Effect.fnUntraced(function* (scenario: SnapshotScenario, seed: number) {
  const { diskMillis, elements, faults, persistEvery, replicated } = scenario
  const trace: Array<NodeObservation> = []
  const violations: Array<string> = []
  const storage = makeMemoryStorage()
  /** By attempt: where its ranks began, and the highest step that one of them began. */
  const attempts = new Map<number, { from: number; reached: number }>()

  const loop = (pause: Effect.Effect<void, string>) =>
    Effect.gen(function* () {
      const { attempt, barrier, rank } = yield* Collective
      const owner = replicated ? -1 : rank
      const initial = { step: 0, owner, values: new Float64Array(elements).fill(owner) }
      let isFirst = true
      const last = yield* (yield* Snapshots).steps(count, { schema: State, initial, replicated }, (state, step) => {
        const seen = attempts.get(attempt) ?? { from: step, reached: step }
        attempts.set(attempt, { ...seen, reached: Math.max(seen.reached, step) })
        if (isFirst && seen.from !== step) violations.push(`attempt ${attempt} began at steps ${seen.from} and ${step}`)
        if (!isRight(state, { step, owner })) violations.push(`rank ${rank} had the wrong state at step ${step}`)
        isFirst = false
        // It is changed in place, at once, which would tear a copy that was not finished.
        state.values.fill(1000 * (step + 1) + owner)
        return Effect.as(Effect.zipRight(pause, barrier), { ...state, step: step + 1 })
      })
      if (!isRight(last, { step: count, owner })) violations.push(`rank ${rank} ended with the wrong state`)
    })

  const traffic = { storeMessages: 0, linkMessages: 0, storeWrites: 0, largestValue: 0, storeBytes: 0 }
  const training = {
    loop,
    settings: { snapshotOverhead: 1, persistEvery: Duration.millis(persistEvery) },
    storage: diskMillis === 0 ? storage : aroundEach(storage, (operation) => Effect.delay(operation, diskMillis))
  }
  const run = yield* runVirtually(runNodes(scenario, trace, traffic, undefined, training), seed, "1 hour")
  if (run.exit === undefined || !Exit.isSuccess(run.exit)) violations.push("the job never ended")
  else if (run.exit.value.some((exit) => Exit.isFailure(exit) && Cause.isDie(exit.cause)))
    violations.push("a node died")
  if (run.leftFibers + run.leftTimers > 0) violations.push("fibers or timers were left running")
  const saved = yield* checkStored(storage, violations)

  // One node may be lost. A job that ends and begins anew under its id has only the disk.
  const serious = faults.filter(({ _tag }) => _tag !== "CrashRank")
  const isSurvivable = serious.length <= 1 && serious.every((fault) => "node" in fault) && scenario.maxNodes > 1
  const inOrder = [...attempts].sort(([a], [b]) => a - b)
  const reached = Math.max(0, ...inOrder.map(([, it]) => it.reached))
  if (isSurvivable) {
    for (const [index, [attempt, { from }]] of inOrder.entries()) {
      const lost = (inOrder[index - 1]?.[1].reached ?? 0) - from
      if (lost > 2) violations.push(`attempt ${attempt} began ${lost} steps back`)
    }
    if (reached - saved > 2) violations.push(`the job reached step ${reached}, and left step ${saved} on disk`)
  }
  return { trace, attempts, saved, violations: [...new Set(violations)] }
})

/**
 * The faults of `simulateNodes`, on a job that snapshots its steps, at times with a slow disk. It checks that all ranks
 * resume at one step with its state, each stored snapshot is right, and the job ends. Where no more than one node is
 * lost, no restart goes back more than two steps, and the job's end leaves no more than two unsaved.
 */
export const simulateSnapshots = (seed: number): Effect.Effect<Simulation> =>
  Effect.gen(function* () {
    const scenario = yield* Effect.withRandom(draw, Random.make(seed))
    const { trace, violations } = yield* playSnapshots(scenario, seed)
    const lines = trace.flatMap((entry) =>
      entry._tag === "Fenced" ||
      entry._tag === "WriteRefused" ||
      entry._tag === "AgentEnded" ||
      entry._tag === "Progress"
        ? []
        : [`${hostName(entry.node)} ${describe(entry)}${"step" in entry ? `, step ${entry.step}` : ""}`]
    )
    return { transcript: [JSON.stringify(scenario), ...lines], violations }
  })
