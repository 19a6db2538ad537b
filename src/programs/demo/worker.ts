/** One rank of `regroup demo`: data-parallel training that resumes from its last checkpoint. */
import * as Console from "effect/Console"
import * as Effect from "effect/Effect"
import * as Option from "effect/Option"
import * as Schema from "effect/Schema"
import { Checkpoints } from "../../services/Checkpoints.js"
import { Collective } from "../../services/Collective.js"
import { Monitor } from "../../services/Monitor.js"
import { runWorker } from "../runWorker.js"
import { backward, descend, initialWeights } from "./model.js"

const steps = 300
const saveEvery = 50
const file = "weights.json"
const Weights = Schema.parseJson(Schema.Array(Schema.Number))

const resume = Effect.gen(function* () {
  const latest = yield* (yield* Checkpoints).latest
  if (Option.isNone(latest)) return { done: 0, weights: initialWeights() }
  const weights = yield* Effect.flatMap(latest.value.readString(file), Schema.decode(Weights))
  return { done: latest.value.step, weights: Float64Array.from(weights) }
})

const injectFaults = Effect.fnUntraced(function* (step: number) {
  const { attempt, rank } = yield* Collective
  if (attempt === 0 && rank === 1 && step === 120) {
    yield* Console.log(`step ${step}: rank ${rank} now kills itself, as the kernel would if memory ran out`)
    process.kill(process.pid, "SIGKILL")
  }
  if (attempt === 1 && rank === 2 && step === 230) {
    yield* Console.log(`step ${step}: rank ${rank} now hangs, as on a stalled disk`)
    yield* Effect.withSpan(Effect.never, "loadBatch")
  }
})

const train = Effect.gen(function* () {
  const [group, monitor, checkpoints] = yield* Effect.all([Collective, Monitor, Checkpoints])
  const start = yield* resume
  let { weights } = start

  for (let step = start.done + 1; step <= steps; step++) {
    if (!process.argv.includes("--no-faults")) yield* injectFaults(step)
    const local = backward(weights, step, group.rank)
    weights = descend(weights, yield* group.allReduce(local.gradient, "mean"))
    if (step > 1 && step % 10 !== 0) continue

    const loss = yield* group.allReduce(local.loss, "mean")
    yield* monitor.report({ loss }, { step })
    if (step > 1 && step % saveEvery !== 0) continue

    if (group.rank === 0) yield* Console.log(`step ${step}/${steps}: loss ${loss.toFixed(6)}`)
    const saved = yield* Schema.encode(Weights)([...weights])
    yield* checkpoints.save({ step, metrics: { loss }, ranks: [0] }, (folder) => folder.write(file, saved))
  }
})

runWorker(Effect.withSpan(train, "train"))
