import * as Clock from "effect/Clock"
import * as Deferred from "effect/Deferred"
import * as Effect from "effect/Effect"
import type * as Exit from "effect/Exit"
import * as Fiber from "effect/Fiber"
import * as Layer from "effect/Layer"
import * as Schema from "effect/Schema"
import * as Stream from "effect/Stream"
import type { JobError } from "../../../src/errors/job.js"
import { WorkerHealthCheckFailedError } from "../../../src/errors/worker.js"
import { CheckpointStorage } from "../../../src/layers/checkpoint-store/CheckpointStorage.js"
import { makeMemoryStorage, memoryFolder } from "../../../src/layers/checkpoint-store/memoryStorage.js"
import { aroundEach, type Storage, StorageError } from "../../../src/layers/checkpoint-store/storage.js"
import { makeJournal } from "../../../src/layers/journal/recorder.js"
import { joinJob } from "../../../src/layers/rendezvous/cluster/cluster.js"
import { nodeSettings } from "../../../src/layers/rendezvous/options.js"
import { hostedStore, serveStore } from "../../../src/layers/rendezvous/store/hosted.js"
import { makeMemoryStore } from "../../../src/layers/rendezvous/store/memory.js"
import type { Entry, Store } from "../../../src/layers/rendezvous/store/Store.js"
import * as MemorySnapshotStore from "../../../src/layers/snapshot-store/MemorySnapshotStore.js"
import type { MakeRule } from "../../../src/layers/watchdog/engine/rule.js"
import { makeWatchdog } from "../../../src/layers/watchdog/watchdog.js"
import type { WorkerServices } from "../../../src/layers/worker/services.js"
import * as FiberWorkerGroup from "../../../src/layers/worker-group/FiberWorkerGroup.js"
import * as Restart from "../../../src/programs/Restart.js"
import { supervise } from "../../../src/programs/supervise.js"
import { Collective } from "../../../src/services/Collective.js"
import { Devices } from "../../../src/services/Devices.js"
import type { JournalEntry } from "../../../src/services/Journal.js"
import { defaultSettings, type Settings } from "../../../src/services/Settings.js"
import { Shutdown } from "../../../src/services/Shutdown.js"
import { Watchdog } from "../../../src/services/Watchdog.js"
import { faultyStore } from "./faultyStore.js"
import {
  etcdOutageLimit,
  gracePeriod,
  isStoreFault,
  type NodeFault,
  type NodeScenario,
  nodeTimeout,
  type StoreFault
} from "./scenario.js"
import { type Barrier, makeWire } from "./wire.js"

/** An entry of the trace: each node's journal, and what the simulator saw, all on the simulator's unskewed clock. */
export type NodeObservation = { readonly at: number; readonly node: number } & (
  | JournalEntry
  | { readonly _tag: "RankBegan" | "RankEnded"; readonly attempt: number; readonly rank: number }
  /** A leader passed the fence that guards a checkpoint's commit. */
  | { readonly _tag: "Fenced"; readonly attempt: number }
  | { readonly _tag: "WriteRefused"; readonly key: string }
  /** The agent has closed all that it opened. */
  | { readonly _tag: "AgentEnded" }
)

export interface Traffic {
  /** To and from the store, and between agents. */
  storeMessages: number
  linkMessages: number
  /** Attempted writes of keys. A lease's renewal counts only as a message. */
  storeWrites: number
  largestValue: number
  /** The values written, and those read by key or by prefix. */
  storeBytes: number
}

/** Wraps a node's whole agent, and the end of one that a fault strikes. */
export interface Meter {
  readonly agent: <A, E, R>(node: number) => (agent: Effect.Effect<A, E, R>) => Effect.Effect<A, E, R>
  readonly loss: (ending: Effect.Effect<unknown>) => Effect.Effect<unknown>
}

const noMeter: Meter = { agent: () => (agent) => agent, loss: (ending) => ending }

/** Takes the place of the workers' own loop, and gives the job snapshots and a folder that its nodes share. */
export interface Training {
  readonly settings: Partial<Settings>
  /** `pause` is a step's work, in which the rank may crash. */
  readonly loop: (pause: Effect.Effect<void, string>) => Effect.Effect<unknown, unknown, WorkerServices>
  readonly storage: Storage
}

export const hostName = (node: number): string => `n${node}`
const storePort = 2379

const skewed = (clock: Clock.Clock, millis: number): Clock.Clock => {
  const unsafeCurrentTimeMillis = () => clock.unsafeCurrentTimeMillis() + millis
  const unsafeCurrentTimeNanos = () => clock.unsafeCurrentTimeNanos() + BigInt(millis) * 1_000_000n
  return {
    [Clock.ClockTypeId]: Clock.ClockTypeId,
    unsafeCurrentTimeMillis,
    unsafeCurrentTimeNanos,
    currentTimeMillis: Effect.sync(unsafeCurrentTimeMillis),
    currentTimeNanos: Effect.sync(unsafeCurrentTimeNanos),
    sleep: (duration) => clock.sleep(duration)
  }
}

const barrierOf = (fault: Exclude<Extract<NodeFault, { lasts: number }>, StoreFault>, storeHost: string): Barrier => {
  const hosts = fault._tag === "StoreOutage" ? [storeHost] : fault.nodes.map(hostName)
  if (fault._tag === "OneWay") return (from, to) => from === hosts[0] && to === hosts[1]
  return (from, to) =>
    hosts.includes(from) !== hosts.includes(to) && (fault._tag !== "NoStore" || from === storeHost || to === storeHost)
}

/** Runs the real supervisor and membership on every node. Only the network and the workers are made up. */
export const runNodes = (
  scenario: NodeScenario,
  trace: Array<NodeObservation>,
  traffic: Traffic,
  meter: Meter = noMeter,
  training?: Training
): Effect.Effect<ReadonlyArray<Exit.Exit<ReadonlyArray<unknown>, JobError>>> =>
  Effect.gen(function* () {
    const clock = yield* Effect.clock
    const now = clock.unsafeCurrentTimeMillis
    const durable = scenario.store === "etcd"
    const storeHost = durable ? "etcd" : hostName(0)
    const wire = yield* makeWire(
      scenario.maxDelay,
      (...ends) => traffic[ends.includes("etcd") ? "storeMessages" : "linkMessages"]++
    )

    const hostStore = Effect.gen(function* () {
      const memory = yield* makeMemoryStore(Number.POSITIVE_INFINITY)
      const put: Store["put"] = (key, value, conditions) => {
        traffic.storeWrites++
        traffic.storeBytes += value.length
        traffic.largestValue = Math.max(traffic.largestValue, value.length)
        return memory.put(key, value, conditions)
      }
      const count = (entries: ReadonlyArray<Entry | undefined>) => {
        for (const entry of entries) traffic.storeBytes += entry?.value.length ?? 0
      }
      const get: Store["get"] = (key) => Effect.tap(memory.get(key), (entry) => count([entry]))
      const list: Store["list"] = (prefix) => Effect.tap(memory.list(prefix), count)
      yield* serveStore(
        { ...memory, put, get, list },
        yield* Effect.orDie(wire.networkOf(storeHost).listen(storePort, ""))
      )
    })
    if (durable) yield* hostStore

    const startNode = Effect.fnUntraced(function* (
      { at, skew, workers }: NodeScenario["starts"][number],
      node: number
    ) {
      const host = hostName(node)
      const network = wire.networkOf(host)
      const signal = yield* Deferred.make<string>()
      const state = { crash: false, broken: false, dead: false }
      const note = (entry: NodeObservation) => Effect.sync(() => void trace.push({ ...entry, at: now() }))

      const worker = Effect.gen(function* () {
        const group = yield* Collective
        const mark = (_tag: "RankBegan" | "RankEnded") =>
          note({ _tag, at, node, attempt: group.attempt, rank: group.rank })
        yield* Effect.acquireRelease(mark("RankBegan"), () => mark("RankEnded"))
        const pause = Effect.gen(function* () {
          yield* Effect.sleep(scenario.stepMillis)
          const { crash } = state
          state.crash = false
          if (crash) yield* Effect.fail("an injected failure")
        })
        if (training) yield* training.loop(pause)
        else while (yield* group.broadcast(Schema.Boolean, now() < scenario.finishAt)) yield* pause
        return group.rank + (yield* group.allReduce(1))
      }).pipe(Effect.scoped)

      const commits: MakeRule = ({ attempt }) =>
        Effect.zipRight(
          attempt.confirm ?? Effect.void,
          note({ _tag: "Fenced", at, node, attempt: attempt.number })
        ).pipe(Effect.delay(scenario.stepMillis), Effect.forever, Effect.forkScoped, Effect.as({}))

      const joining = Effect.gen(function* () {
        if (host === storeHost) yield* hostStore
        const options = {
          jobId: "simulated",
          nodes: { min: scenario.minNodes, max: scenario.maxNodes },
          nodeTimeout,
          startupTimeout: 60_000
        }
        const settings = yield* nodeSettings(options, { timeout: () => (durable ? etcdOutageLimit : nodeTimeout) })
        const backend = {
          network,
          durable,
          store: faultyStore(
            yield* hostedStore(network.dial({ host: storeHost, port: storePort }, "")),
            scenario,
            now,
            (key) => note({ _tag: "WriteRefused", at, node, key })
          ),
          endpoint: storeHost,
          secret: "",
          isHostedHere: () => host === storeHost,
          interfaceFor: () => Effect.succeed(undefined),
          adviceOnLoss: "",
          causesIfUnreachable: []
        }
        return yield* joinJob(backend, { ...settings, host, id: host, pid: node })
      })

      const devices = Layer.succeed(Devices, {
        place: Effect.succeed({ workers: Array.from({ length: workers }, () => ({})) }),
        check: Effect.suspend(() =>
          state.broken
            ? new WorkerHealthCheckFailedError({ ranks: [], host, check: "device", failure: "injected" })
            : Effect.void
        )
      })
      const extra = scenario.faults.length > 0 ? [commits] : []
      const checkpoints = training && { directory: memoryFolder }
      const watchdog = Layer.scoped(
        Watchdog,
        makeWatchdog({ ...defaultSettings, ...training?.settings }, { extra, checkpoints })
      )
      const storage = aroundEach(training?.storage ?? makeMemoryStorage(), (operation) =>
        Effect.suspend(() => (state.dead ? new StorageError({ message: "the node is dead" }) : operation))
      )
      // A node that comes after the job's end starts another under the same id. It resumes, as in a shared folder.
      const membership = Effect.map(joining, ({ instance, layer }) => {
        const firstAttempt = trace.reduce(
          (next, entry) => ("attempt" in entry ? Math.max(next, (entry.attempt ?? 0) + 1) : next),
          0
        )
        const resumed = makeJournal({ runId: instance, write: (entry) => note({ ...entry, node }) }, { firstAttempt })
        return Layer.provideMerge(layer, Layer.effectContext(resumed))
      })
      const fiber = yield* supervise({
        restart: Restart.budget(scenario.maxRestarts),
        shutdownTimeout: gracePeriod
      }).pipe(
        Effect.provide(
          Layer.provideMerge(
            Layer.mergeAll(FiberWorkerGroup.layer(worker), devices, watchdog, MemorySnapshotStore.layer()),
            Layer.unwrapScoped(membership)
          )
        ),
        Effect.provideService(CheckpointStorage, storage),
        Effect.provideService(Shutdown, { requested: signal, hurried: Effect.never, forwarded: Stream.empty }),
        Effect.ensuring(note({ _tag: "AgentEnded", at, node })),
        Effect.withClock(skewed(clock, skew)),
        meter.agent(node),
        Effect.delay(at),
        Effect.forkScoped
      )
      return { fiber, signal, state }
    })
    const nodes = yield* Effect.forEach(scenario.starts, startNode)

    const injectFault = Effect.fnUntraced(function* (fault: NodeFault) {
      if (isStoreFault(fault)) return
      if (!("node" in fault)) {
        yield* wire.block(barrierOf(fault, storeHost))
        return yield* Effect.sleep(fault.lasts)
      }
      const [host, target] = [hostName(fault.node), nodes[fault.node]]
      if (target === undefined) return
      if (fault._tag === "Signal") return yield* Deferred.succeed(target.signal, "SIGTERM")
      target.state.crash ||= fault._tag === "CrashRank"
      target.state.broken ||= fault._tag === "BreakDevice"
      if (fault._tag !== "Kill" && fault._tag !== "PowerLoss") return
      target.state.dead = true
      wire.kill(host, (to) => fault._tag === "Kill" && to !== "etcd")
      yield* meter.loss(Fiber.interrupt(target.fiber))
      if (fault._tag === "PowerLoss")
        yield* Effect.zipRight(
          wire.block((...ends) => ends.includes(host)),
          Effect.never
        )
    }, Effect.scoped)
    for (const fault of scenario.faults) yield* Effect.forkScoped(Effect.delay(injectFault(fault), fault.at))

    return yield* Effect.forEach(nodes, ({ fiber }) => Fiber.await(fiber))
  }).pipe(Effect.scoped)
