import { delimiter, join, resolve } from "node:path"
import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import { type Attempt, localShare, type TorchStore } from "../../../services/Attempt.js"
import type { Placement } from "../../../services/Devices.js"
import { workerVariables } from "../../../services/Protocol.js"
import { type MissingAssetError, typeScriptLoader } from "../../platform/assets.js"
import { inheritedEnvironment } from "../../platform/secrets.js"
import type { Command, Environment, RankSpec } from "./launcher.js"
import type { ProcessOptions, Program } from "./options.js"
import { startupFailure } from "./startupFailure.js"

const runPath = "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"

export const pythonCommand = ({
  interpreter,
  mode,
  target
}: Extract<Program, { _tag: "Python" }>): Omit<Command, "env"> => {
  const how = { script: [], module: ["-m"], "run-path": ["-c", runPath] }[mode]
  return { command: interpreter, args: ["-u", ...how, target] }
}

/** The command line up to the program's own arguments. */
const programCommand = (program: Program): Either.Either<Omit<Command, "env">, MissingAssetError> => {
  switch (program._tag) {
    case "Python":
      return Either.right(pythonCommand(program))
    case "Node":
      return /\.([cm]?ts|tsx)$/.test(program.file)
        ? Either.map(typeScriptLoader(resolve(program.file)), (url) => ({
            command: process.execPath,
            args: ["--import", url, program.file]
          }))
        : Either.right({ command: process.execPath, args: [program.file] })
    case "Executable":
      return Either.right({ command: program.command, args: [] })
  }
}

/** Python's `string.Template.safe_substitute`, which torchrun uses for the rank macro and the prefix. */
export const substitute = (template: string, values: Readonly<Record<string, string | number>>): string =>
  template.replace(/\$(?:\$|([A-Za-z_]\w*)|\{([A-Za-z_]\w*)\})/g, (whole, bare?: string, braced?: string) => {
    const name = bare ?? braced
    if (name === undefined) return "$"
    return Object.hasOwn(values, name) ? `${values[name]}` : whole
  })

export const roleOf = (options: ProcessOptions): string => options.role ?? "default"

/** Whether the launcher should serve PyTorch's store. The variable is torchrun's own way to leave that to rank 0. */
export const wantsTorchStore = ({ program }: ProcessOptions, env: Environment): boolean =>
  program._tag !== "Node" && env.TORCH_DISABLE_SHARE_RDZV_TCP_STORE !== "1"

/** The variables that are the same for every rank of every attempt. */
export const jobEnvironment = (
  options: ProcessOptions,
  socket: string,
  bootFolder: string | undefined
): Environment => {
  const inherited: Record<string, string> = {}
  for (const [name, value] of Object.entries({ ...inheritedEnvironment(), ...options.env })) {
    if (value !== undefined) inherited[name] = value
  }
  // It tells a rank's children that they are not the rank. A job started by a rank has ranks of its own.
  delete inherited.REGROUP_PROBE_PID
  delete inherited.REGROUP_TORCH_STORE
  delete inherited.REGROUP_RESUMED_RUN
  delete inherited.REGROUP_ROLLS_BACK
  const pythonPath = [bootFolder, inherited.PYTHONPATH]
  return {
    TORCH_NCCL_ASYNC_ERROR_HANDLING: "1",
    // Ranks write to pipes, so a progress bar cannot ask for the terminal's size, and a wrapped Python would buffer.
    ...(process.stderr.isTTY &&
      process.stderr.columns > 0 && { COLUMNS: `${process.stderr.columns}`, LINES: `${process.stderr.rows}` }),
    ...(options.program._tag === "Executable" && { PYTHONUNBUFFERED: "1" }),
    ...inherited,
    ...(bootFolder && { PYTHONPATH: pythonPath.filter(Boolean).join(delimiter) }),
    ...(options.autoResume && { REGROUP_RESUMED_RUN: options.runDir === undefined ? "" : resolve(options.runDir) }),
    ...(options.autoResume && options.rollsBack && { REGROUP_ROLLS_BACK: "1" }),
    ROLE_NAME: roleOf(options),
    TORCHELASTIC_MAX_RESTARTS: `${options.maxRestarts ?? 0}`,
    TORCHELASTIC_USE_AGENT_STORE: wantsTorchStore(options, inherited) ? "True" : "False",
    TORCHELASTIC_SIGNALS_TO_HANDLE: options.signalsToHandle ?? "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
    [workerVariables.socket]: socket
  }
}

export interface RankFiles {
  /** The rank's place in the run folder, if there is one. */
  readonly folder: string | undefined
  /** Where torch's `@record` writes. */
  readonly error: string
  /** Where Python's faulthandler writes. */
  readonly fault: string
}

export const rankFiles = (options: ProcessOptions, scratch: string, attempt: number, rank: number): RankFiles => {
  const folder = options.runDir === undefined ? undefined : resolve(options.runDir, `attempt_${attempt}`, `${rank}`)
  const stem = join(scratch, `${attempt}.${rank}`)
  return { folder, error: folder === undefined ? `${stem}.json` : join(folder, "error.json"), fault: `${stem}.fault` }
}

/** Whether ranks get `OMP_NUM_THREADS=1`, lest each start a thread for every core. */
export const limitsThreads = (env: Environment, attempt: Attempt): boolean =>
  localShare(attempt).size > 1 && env.OMP_NUM_THREADS === undefined

const virtualDevice = (env: Environment, localRank: number): string | undefined =>
  env.CUDA_VISIBLE_DEVICES === undefined ? `${localRank}` : env.CUDA_VISIBLE_DEVICES.split(",")[localRank]?.trim()

/** python/regroup/_adapters/store.py reads `REGROUP_TORCH_STORE`, which outlasts a script's changes to the others. */
const storeVariables = ({ master }: Attempt, store: TorchStore | undefined, errorFile: string): Environment => ({
  TORCHELASTIC_USE_AGENT_STORE: store === undefined ? "False" : "True",
  ...(master && { MASTER_ADDR: master.address, MASTER_PORT: `${(store ?? master).port}` }),
  ...(master && store && { REGROUP_TORCH_STORE: [master.address, store.port, store.fallbackPort, errorFile].join(" ") })
})

/** How to start each of this node's ranks, by torchrun's contract. */
export const rankSpecs = Effect.fnUntraced(function* (
  options: ProcessOptions,
  job: { readonly env: Environment; readonly folder: string },
  attempt: Attempt,
  placement: Placement,
  store: TorchStore | undefined
) {
  const { args, command } = yield* Either.mapLeft(programCommand(options.program), startupFailure)
  // Node does not inherit an ignored signal.
  const ignoring = (options.program._tag === "Node" ? (options.ignoredSignals ?? []) : []).map(
    (name) => `--import=data:text/javascript,process.on("${name}",()=>{})`
  )
  const { numaBinding } = options
  const { firstRank, size } = localShare(attempt)
  const cpus =
    numaBinding === undefined
      ? []
      : yield* Effect.flatMap(
          Effect.promise(() => import("./numa.js")),
          (numa) => numa.bindRanks(numaBinding, size, job.env)
        )
  const shared: Environment = {
    ...(attempt.networkInterface !== undefined && { GLOO_SOCKET_IFNAME: attempt.networkInterface }),
    ...job.env,
    ...(limitsThreads(job.env, attempt) && { OMP_NUM_THREADS: "1" }),
    WORLD_SIZE: `${attempt.worldSize}`,
    LOCAL_WORLD_SIZE: `${size}`,
    GROUP_RANK: `${attempt.nodeRank}`,
    GROUP_WORLD_SIZE: `${attempt.nodes.length}`,
    ROLE_WORLD_SIZE: `${(attempt.role ?? attempt).worldSize}`,
    TORCHELASTIC_RUN_ID: attempt.runId,
    TORCHELASTIC_RESTART_COUNT: `${attempt.restarts}`,
    [workerVariables.attempt]: `${attempt.number}`
  }
  return yield* Effect.forEach(attempt.ranks, (rank) => {
    const localRank = rank - firstRank
    const device = options.virtualLocalRank ? virtualDevice(job.env, localRank) : undefined
    if (options.virtualLocalRank && !device) {
      return Effect.fail(startupFailure(`CUDA_VISIBLE_DEVICES has no entry for local rank ${localRank}`, [rank]))
    }
    const files = rankFiles(options, job.folder, attempt.number, rank)
    const programArgs = (options.args ?? []).map((arg) =>
      options.rankMacro ? substitute(arg, { local_rank: localRank }) : arg
    )
    const bound = cpus[localRank]
    return Effect.succeed<RankSpec>({
      rank,
      localRank,
      command: bound ? "taskset" : command,
      args: [...(bound ? ["-c", bound.join(","), command] : []), ...ignoring, ...args, ...programArgs],
      programArgs,
      cpus: bound,
      env: {
        ...shared,
        ...storeVariables(attempt, store, files.error),
        RANK: `${rank}`,
        ROLE_RANK: `${attempt.role ? attempt.role.firstRank + localRank : rank}`,
        LOCAL_RANK: `${localRank}`,
        TORCHELASTIC_ERROR_FILE: files.error,
        REGROUP_STACK_FILE: files.fault,
        ...options.rankEnv,
        ...(device && { LOCAL_RANK: "0", CUDA_VISIBLE_DEVICES: device }),
        ...placement.workers[localRank]
      }
    })
  })
})
