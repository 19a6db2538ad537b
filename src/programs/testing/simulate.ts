import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import * as Random from "effect/Random"
import * as Schedule from "effect/Schedule"
import * as Stream from "effect/Stream"
import { WorkerHealthCheckFailedError } from "../../errors/worker.js"
import * as MemoryJournal from "../../layers/journal/MemoryJournal.js"
import * as LocalRendezvous from "../../layers/rendezvous/LocalRendezvous.js"
import * as RuleWatchdog from "../../layers/watchdog/RuleWatchdog.js"
import * as FiberWorkerGroup from "../../layers/worker-group/FiberWorkerGroup.js"
import { AroundRank } from "../../layers/worker-group/fibers.js"
import { Devices } from "../../services/Devices.js"
import { Shutdown } from "../../services/Shutdown.js"
import * as Restart from "../Restart.js"
import { supervise } from "../supervise.js"
import { inject } from "./inject.js"
import { type Observation, violationsIn } from "./invariants.js"
import { deadlines, drawScenario, type Scenario } from "./scenario.js"
import { simulatedWorker } from "./simulatedWorker.js"
import { runVirtually } from "./virtualTime.js"

export interface Simulation {
  /** What happened, a line each. The same seed gives the same lines. Their wording may change between releases. */
  readonly transcript: ReadonlyArray<string>
  /** Each invariant that was broken, in a sentence. Empty if all held. */
  readonly violations: ReadonlyArray<string>
}

const runScenario = (scenario: Scenario, trace: Array<Observation>) =>
  Effect.gen(function* () {
    const { failedChecks, faults, maxRestarts, recovery, restartWindow, stop, worldSize } = scenario
    const { shutdownTimeout } = deadlines
    const now = (yield* Effect.clock).unsafeCurrentTimeMillis
    const note = (entry: Observation) => Effect.sync(() => void trace.push(entry))

    const injected = inject(faults, (fault, attempt) => trace.push({ _tag: "Struck", at: now(), attempt, fault }))
    const around: AroundRank["Type"] = (session, run) => {
      const mark = (_tag: "RankBegan" | "RankEnded") =>
        Effect.suspend(() => note({ _tag, at: now(), attempt: session.attempt, rank: session.rank }))
      return Effect.acquireUseRelease(
        mark("RankBegan"),
        () => injected(session, run),
        () => mark("RankEnded")
      )
    }
    let checks = 0
    const brokenDevice = new WorkerHealthCheckFailedError({
      ranks: [],
      host: "simulated",
      check: "device",
      failure: "injected"
    })
    const devices = Layer.succeed(Devices, {
      place: Effect.succeed({ workers: Array.from({ length: worldSize }, () => ({})) }),
      check: Effect.delay(
        Effect.suspend(() => (failedChecks.includes(checks++) ? Effect.fail(brokenDevice) : Effect.void)),
        50
      )
    })
    const stopTime = (how: "signal" | "interrupt") =>
      Effect.suspend(() => (stop?.how === how ? Effect.sleep(Math.max(0, stop.at - now())) : Effect.never))

    const budget = Number.isFinite(restartWindow)
      ? Restart.window(maxRestarts, restartWindow)
      : Restart.budget(maxRestarts)
    const worker = simulatedWorker(scenario, (seen) => trace.push({ ...seen, at: now() }))
    const group = FiberWorkerGroup.layer(worker, { recovery, shutdownTimeout })
    return yield* supervise({ restart: Schedule.intersect(budget, Restart.backoff()), shutdownTimeout }).pipe(
      Effect.provide(
        Layer.mergeAll(group, devices, LocalRendezvous.layer(), RuleWatchdog.layer(deadlines)).pipe(
          Layer.provideMerge(MemoryJournal.layer({ runId: "simulated", write: note }))
        )
      ),
      Effect.provideService(AroundRank, around),
      Effect.provideService(Shutdown, {
        requested: Effect.as(stopTime("signal"), "SIGTERM"),
        hurried: Effect.never,
        forwarded: Stream.empty
      }),
      Effect.raceFirst(Effect.zipRight(stopTime("interrupt"), Effect.interrupt))
    )
  })

export const describe = (entry: Observation): string => {
  const about = ["attempt" in entry && `attempt ${entry.attempt}`, "rank" in entry && `rank ${entry.rank}`].filter(
    Boolean
  )
  const outcome = entry._tag === "AttemptDecided" ? entry.verdict.outcome : undefined
  const detail =
    entry._tag === "Struck"
      ? `${entry.fault._tag} on rank ${entry.fault.rank}`
      : entry._tag === "Moved"
        ? entry.how
        : outcome?._tag === "Failed"
          ? `${outcome.error._tag}: ${outcome.error.message}`
          : (outcome?._tag ?? ("message" in entry && entry.message))
  return `${(entry.at / 1000).toFixed(3).padStart(9)} s  ${[entry._tag, ...about, detail].filter(Boolean).join(", ")}`
}

/**
 * Drives the real supervisor through the job and the faults that the seed draws, in virtual time, and checks that one
 * attempt is live at a time, blame is true, no collective gives a wrong value, budgets hold, nothing is left
 * running and the job finishes.
 */
export const simulate = (seed: number): Effect.Effect<Simulation> =>
  Effect.gen(function* () {
    const scenario = yield* Effect.withRandom(drawScenario, Random.make(seed))
    const trace: Array<Observation> = []
    const run = yield* runVirtually(runScenario(scenario, trace), seed, Duration.hours(3))
    return { transcript: trace.map(describe), violations: violationsIn({ scenario, trace, run }) }
  })
