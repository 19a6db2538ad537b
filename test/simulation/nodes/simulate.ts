import * as Effect from "effect/Effect"
import * as Random from "effect/Random"
import { describe, type Simulation } from "../../../src/programs/testing/simulate.js"
import { runVirtually } from "../../../src/programs/testing/virtualTime.js"
import { nodeViolationsIn } from "./invariants.js"
import { hostName, type Meter, type NodeObservation, runNodes, type Traffic } from "./run.js"
import { drawNodeScenario, type NodeScenario } from "./scenario.js"

export const play = Effect.fnUntraced(function* (scenario: NodeScenario, seed: number, meter?: Meter) {
  const trace: Array<NodeObservation> = []
  const traffic: Traffic = { storeMessages: 0, linkMessages: 0, storeWrites: 0, largestValue: 0, storeBytes: 0 }
  const run = yield* runVirtually(runNodes(scenario, trace, traffic, meter), seed, "1 hour")
  return { trace, traffic, run, violations: nodeViolationsIn({ scenario, trace, run }) }
})

/**
 * As `simulate`, for a job on several nodes with skewed clocks, late messages, partitions, lost nodes and a store that
 * is slow, full or read-only. It checks that one attempt is live at a time, no rank is held twice, all nodes have one
 * verdict, no wait on the store outlasts its timeout, a signal ends a node in time, and the job ends.
 */
export const simulateNodes = (seed: number): Effect.Effect<Simulation> =>
  Effect.gen(function* () {
    const scenario = yield* Effect.withRandom(drawNodeScenario, Random.make(seed))
    const { trace, violations } = yield* play(scenario, seed)
    const lines = trace.flatMap((entry) =>
      entry._tag === "Fenced" || entry._tag === "WriteRefused" || entry._tag === "AgentEnded"
        ? []
        : [`${hostName(entry.node)} ${describe(entry)}`]
    )
    return { transcript: [JSON.stringify(scenario), ...lines], violations }
  })
