import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import * as FiberSet from "effect/FiberSet"
import * as Layer from "effect/Layer"
import type * as Scope from "effect/Scope"
import type { WorkerGroupStartupFailedError } from "../../../errors/worker.js"
import type { Attempt, TorchStore } from "../../../services/Attempt.js"
import type { Placement } from "../../../services/Devices.js"
import { Journal } from "../../../services/Journal.js"
import { defaultSettings } from "../../../services/Settings.js"
import { Shutdown } from "../../../services/Shutdown.js"
import { WorkerGroup } from "../../../services/WorkerGroup.js"
import { packageVersion, pythonBootFolder } from "../../platform/assets.js"
import { makeFolders } from "../../platform/files.js"
import { openFolderQueue } from "../../platform/folderQueue.js"
import { makeLines } from "../output/lines.js"
import { makeLogs } from "../output/logs.js"
import { traceParent } from "../output/telemetry.js"
import { limitsThreads, rankFiles, rankSpecs, wantsTorchStore } from "../spec/environment.js"
import type { MakeLauncher } from "../spec/launcher.js"
import type { ProcessOptions, Program } from "../spec/options.js"
import { startupFailure } from "../spec/startupFailure.js"
import { makeControl } from "./control.js"
import { coldLauncher, makeHost } from "./host.js"
import { type Job, startWorkers } from "./workers.js"

const threadsNotice =
  "each rank gets OMP_NUM_THREADS=1, so as not to overload the machine; set it yourself to change that"

/** Stands in for the attempt that a node has yet to join. */
const provisional = (runId: string, { workers }: Placement): Attempt => ({
  runId,
  number: 0,
  restarts: 0,
  worldSize: workers.length,
  nodes: [{ host: "localhost", firstRank: 0, size: workers.length }],
  nodeRank: 0,
  ranks: workers.map((_, rank) => rank),
  master: { address: "127.0.0.1", port: 0 }
})

const provisionalStore: TorchStore = { port: 0, fallbackPort: 0 }

/** A Python program needs the probe. Any other command may turn out to run Python, but can run without it. */
const findProbe = (
  program: Program,
  warn: Job["warn"]
): Effect.Effect<string | undefined, WorkerGroupStartupFailedError> =>
  Effect.catchAll(pythonBootFolder(), (missing) => {
    if (program._tag === "Python") return Effect.fail(startupFailure(missing))
    if (program._tag === "Node") return Effect.succeed(undefined)
    return Effect.as(warn("probe", `Python processes will run without the probe. ${missing.message}`), undefined)
  })

/** A variable that the application has inherited, or has set for its workers, stays. */
const inTrace = (options: ProcessOptions) =>
  Effect.map(
    traceParent,
    (header): ProcessOptions =>
      header === undefined || options.telemetry === false || process.env.TRACEPARENT !== undefined
        ? options
        : { ...options, env: { TRACEPARENT: header, ...options.env } }
  )

const make = Effect.fnUntraced(function* <R>(options: ProcessOptions, makeLauncher: MakeLauncher<R>) {
  const journal = yield* Journal
  const fork = yield* FiberSet.makeRuntime()
  const warn = (topic: string, message: string) => journal.record({ _tag: "Notice", level: "warning", topic, message })
  const said = new Set<string>()
  const isNew = (topic: string) => !said.has(topic) && Boolean(said.add(topic))

  const warnOnce = (topic: string, message: string) => void (isNew(topic) && fork(warn(topic, message)))
  const queue =
    options.runDir === undefined
      ? undefined
      : yield* openFolderQueue(options.runDir, (message) => fork(warn("disk", message)))
  const logs = queue && makeLogs(queue, warnOnce)

  const { tracker, host, socket, restore } = yield* makeHost(
    yield* inTrace(options),
    yield* findProbe(options.program, warn)
  )
  const control = yield* makeControl(host, socket)
  const launcher = yield* makeLauncher(host, coldLauncher(host))
  const { grace = defaultSettings.shutdownTimeout, output = "inherit" } = options
  const lines =
    output === "inherit" || output === "discard"
      ? undefined
      : yield* makeLines(output, grace, (message) => warnOnce("output", message))
  const job: Job = {
    options,
    version: Either.getOrUndefined(packageVersion()),
    host,
    tracker,
    control,
    launcher,
    shutdown: yield* Shutdown,
    warn,
    warnOnce,
    lines,
    logs,
    fork
  }

  const wantsStore = wantsTorchStore(options, host.env)
  const refused = (reason: string) => warnOnce("store", `PyTorch's store closed a client's connection: ${reason}`)
  /** A job may never use the port, so it is not stopped for the lack of it. */
  const serveStore = ({ serveTorchStore }: Attempt) =>
    wantsStore && serveTorchStore
      ? Effect.catchAll(serveTorchStore(refused), ({ message }) => {
          const warning = `PyTorch's store cannot be served (${message}), so it is left to rank 0`
          return Effect.as(isNew("store-port") ? warn("store", warning) : Effect.void, undefined)
        })
      : Effect.succeed(undefined)

  return WorkerGroup.of({
    start: Effect.fn("WorkerGroup.start")(function* (attempt, placement) {
      if (options.program._tag === "Python" && limitsThreads(host.env, attempt) && isNew("threads")) {
        yield* journal.record({ _tag: "Notice", level: "info", topic: "threads", message: threadsNotice })
      }
      // A rank may write its error file at once. If its folder cannot be made, opening its logs gives the warning.
      const folders = attempt.ranks.flatMap(
        (rank) => rankFiles(options, host.folder, attempt.number, rank).folder ?? []
      )
      const makeAll = async () => {
        for (const folder of folders) await makeFolders(folder)
      }
      if (logs !== undefined) yield* logs.queue.briefly(folders[0] ?? "", makeAll)
      yield* restore
      const store = yield* serveStore(attempt)
      return yield* startWorkers(job, attempt, yield* rankSpecs(options, host, attempt, placement, store))
    }),
    prepare: (placement) =>
      rankSpecs(
        options,
        host,
        provisional(journal.runId, placement),
        placement,
        wantsStore ? provisionalStore : undefined
      ).pipe(
        Effect.flatMap((specs) => launcher.prepare?.(specs) ?? Effect.void),
        // Whatever is wrong, the start itself will say.
        Effect.ignore
      )
  })
})

/** A group of processes. The launcher is how a rank's process comes to be. */
export const processLayer = <R = never>(
  options: ProcessOptions,
  makeLauncher: MakeLauncher<R>
): Layer.Layer<WorkerGroup, WorkerGroupStartupFailedError, Journal | Exclude<R, Scope.Scope>> =>
  Layer.scoped(WorkerGroup, make(options, makeLauncher))
