import { test } from "node:test"
import * as Effect from "effect/Effect"
import { launch, runWorker } from "effect-regroup/v4"
import { Conformance } from "effect-regroup/v4/testing"

const inFibers = (scenario, options) => launch(Conformance.worker(scenario), options)
const inProcesses = (scenario, options) =>
  launch({ module: import.meta.url, args: [scenario] }, { ...options, ...Conformance.schemas, standby: false })

if (process.argv[2] !== undefined) runWorker(Conformance.worker(process.argv[2]), Conformance.schemas)
else {
  const suites = {
    fibers: Conformance.checks(inFibers, { isolated: false, deadline: 700 }),
    processes: Conformance.checks(inProcesses)
  }
  for (const [group, checks] of Object.entries(suites)) {
    for (const { name, run } of checks) test(`${group}: ${name}`, () => Effect.runPromise(run))
  }
}
