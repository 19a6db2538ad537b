// A worker whose job comes to have every metric: it reports, saves, is warned of, fails and recovers. Then it waits.
import { readdirSync, readFileSync } from "node:fs"
import * as Effect from "effect/Effect"
import { Checkpoints, Collective, Monitor, runWorker } from "effect-regroup"

const isWarned = () =>
  readdirSync("run/events").some((file) => readFileSync(`run/events/${file}`, "utf8").includes('"topic":"hang"'))

runWorker(
  Effect.gen(function* () {
    const [group, monitor, checkpoints] = yield* Effect.all([Collective, Monitor, Checkpoints])
    yield* monitor.report({ loss: 1 }, { step: 1 })
    if (group.attempt === 0) {
      yield* checkpoints.save({ step: 1 }, (folder) => folder.write(`rank-${group.rank}`, "state"))
      if (group.rank === 1) {
        while (!isWarned()) yield* Effect.sleep(20)
        return yield* Effect.fail("a crash")
      }
    }
    yield* group.barrier
    console.log("all has happened")
    yield* Effect.never
  })
)
