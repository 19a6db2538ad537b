/** Every flag of `regroup run`. The key gives the name: `nprocPerNode` is `--nproc-per-node`. */
import * as Duration from "effect/Duration"
import * as Schema from "effect/Schema"
import { defaultSettings } from "../../../services/Settings.js"
import { stopSignals } from "../signals.js"
import * as Values from "./values.js"

export interface Described {
  /** The placeholder for its value in the help. A switch has none. */
  readonly takes: string | undefined
  readonly help: string
}

const optional = <A>(takes: string, value: Values.Value<A>, help: string) =>
  Object.assign(Schema.optional(value), { takes, help })

const defaulted = <A>(takes: string | undefined, value: Values.Value<A>, fallback: NoInfer<A>, help: string) =>
  Object.assign(Schema.optionalWith(value, { default: () => fallback }), { takes, help })

const toggle = (help: string) => defaulted(undefined, Values.Switch, false, help)

const timeout = (fallback: Duration.Duration, help: string) => defaulted("TIME", Values.Timeout, fallback, help)

/** These also have an underscore spelling, a `PET_` variable, and may be cut to a unique prefix. */
export const torchrunFlags = {
  nnodes: defaulted("N|MIN:MAX", Values.Nodes, { min: 1, max: 1 }, "Number of nodes (1)"),
  nprocPerNode: optional("N", Values.WorkerCount, "Workers on this node: a number, auto, cpu, gpu, xpu or npu (1)"),
  maxRestarts: defaulted("N", Values.Restarts, 0, "Restarts of the whole group; -1 for no limit (0)"),
  module: toggle("The program is a Python module"),
  noPython: toggle("Execute the program directly"),
  runPath: toggle("Run the script through runpy.run_path"),
  standalone: toggle("One node, on a free port"),
  rdzvBackend: defaulted("NAME", Values.Name, "static", "static, c10d, etcd or etcd-v2 (static)"),
  rdzvEndpoint: defaulted("HOST:PORT", Values.Endpoints, [], "Where the nodes meet; for etcd, a comma list"),
  rdzvId: optional("ID", Values.Name, "The job's id, the same on every node"),
  rdzvConf: defaulted("K=V,...", Values.Pairs, new Map(), "Settings of the rendezvous"),
  nodeRank: optional("N", Values.integer(0, Values.limits.nodes - 1), "This node's rank, for static (0)"),
  masterAddr: optional("HOST", Values.Name, "The address of node 0, for static (127.0.0.1)"),
  masterPort: optional(
    "PORT",
    Values.integer(0, 65535),
    "The port on node 0, for static (free on one node, else 29500)"
  ),
  localAddr: optional("HOST", Values.Name, "The address that this node advertises"),
  logDir: optional("DIR", Values.Name, "Where run folders are made (.regroup)"),
  redirects: defaulted("STREAMS", Values.Streams, 0, "Keep off the console: 1 stdout, 2 stderr, 3 both, or 0:1,1:3"),
  tee: defaulted("STREAMS", Values.Streams, 0, "Show with the rank as a prefix; values as for --redirects"),
  localRanksFilter: defaulted(
    "N,...",
    Values.integers(0, Values.limits.workersPerNode - 1),
    [],
    "Show only these local ranks on the console"
  ),
  duplicateStdoutFilters: defaulted(
    "TEXT,...",
    Values.Substrings,
    [],
    "Copy matching teed lines to filtered_stdout.log"
  ),
  duplicateStderrFilters: defaulted(
    "TEXT,...",
    Values.Substrings,
    [],
    "Copy matching teed lines to filtered_stderr.log"
  ),
  role: defaulted("NAME", Values.Name, "default", "The workers' role, and the start of the prefix (default)"),
  signalsToHandle: defaulted(
    "SIG,...",
    Values.Signals,
    stopSignals,
    "Signals that stop the job (SIGTERM,SIGINT,SIGHUP,SIGQUIT)"
  ),
  shutdownTimeout: defaulted("TIME", Values.Grace, defaultSettings.shutdownTimeout, "Grace before SIGKILL (30s)"),
  monitorInterval: defaulted(
    "TIME",
    Values.Interval,
    defaultSettings.monitorInterval,
    "How often a rank gives a sign of life (1s)"
  ),
  virtualLocalRank: toggle("Give every worker LOCAL_RANK=0 and one visible GPU"),
  numaBinding: optional(
    "MODE",
    Values.choice("node", "socket", "exclusive", "core-complex"),
    "Bind workers near their GPU: node, socket, exclusive or core-complex"
  ),
  startMethod: optional("NAME", Values.choice("spawn", "fork", "forkserver"), "Accepted; it has no effect"),
  logsSpecs: optional("NAME", Values.Name, "A Python plug-in of torchrun; only default is accepted"),
  eventLogHandler: optional("NAME", Values.Name, "A Python plug-in of torchrun; null and console are accepted")
}

/** These are spelled in full, and have a `REGROUP_` variable. */
export const regroupFlags = {
  runDir: optional("DIR", Values.Name, "The exact folder for this run; naming it again resumes"),
  hangWarn: timeout(defaultSettings.hangWarn, "Name late ranks and show their stacks after this long (60s)"),
  collectiveTimeout: timeout(defaultSettings.collectiveTimeout, "Fail when a collective has waited this long (off)"),
  startupTimeout: timeout(
    defaultSettings.startupTimeout,
    "For nodes, rank tables and library workers to be ready (15m)"
  ),
  initTimeout: timeout(defaultSettings.initTimeout, "For ranks to meet in init_process_group (off)"),
  healthCheckTimeout: timeout(defaultSettings.healthCheckTimeout, "Fail when a rank gives no sign of life (off)"),
  progressTimeout: timeout(defaultSettings.progressTimeout, "Fail when there is no progress for this long (off)"),
  outputTimeout: timeout(defaultSettings.outputTimeout, "Fail when there is no output for this long (off)"),
  fatalExitCodes: defaulted("N,...", Values.integers(1, 255), [], "Never restart on these exit codes"),
  restartWindow: timeout(Duration.infinity, "Count only the restarts within this time (off)"),
  restartBackoff: defaulted("TIME", Values.Grace, Duration.seconds(5), "The longest pause between quick failures (5s)"),
  warm: defaulted(
    "MODE",
    Values.choice("auto", "on", "off"),
    "auto",
    "Warm starts: auto (restarts), on (all) or off (auto)"
  ),
  checkpointDir: optional("DIR", Values.Name, "Where checkpoints go (in the run folder)"),
  keepCheckpoints: defaulted("N", Values.countOr("all"), Infinity, "Keep the best N checkpoints, and the latest (all)"),
  checkpointScore: optional("METRIC", Values.Name, "The metric that ranks checkpoints"),
  checkpointOrder: defaulted("ORDER", Values.choice("max", "min"), "max", "Whether the best score is max or min (max)"),
  checkpointHashes: toggle("Store each file's SHA-256, and check it on resuming"),
  rollbackAfter: defaulted(
    "N",
    Values.countOr("off"),
    Infinity,
    "Set a checkpoint aside after N failures from it (off)"
  ),
  nodeTimeout: timeout(Duration.seconds(10), "Silence after which a node is lost (10s)"),
  noAuth: toggle("Let nodes join without the shared secret"),
  rankTable: optional("FILE", Values.Name, "Start one worker for each device in this Ascend rank table"),
  replicaSize: optional("N", Values.integer(1), "The devices that one model replica needs"),
  restoreRanks: optional("N,...", Values.RestoreRanks, "The ranks that make up one replica"),
  shardGroups: optional("FILE", Values.Name, "The groups of ranks that hold the same shard"),
  faultFile: optional("FILE", Values.Name, "Names the faulty devices; read before each attempt"),
  serverId: optional("ID", Values.Name, "This server in the rank table"),
  deviceCheck: optional("COMMAND", Values.Name, "Must pass on a node before each attempt"),
  noGpuCheck: toggle("Do not check the visible GPUs with nvidia-smi"),
  metricsPort: defaulted(
    "[ADDR:]PORT",
    Values.ListenAddress,
    "off",
    "Serve Prometheus metrics, on loopback by default (off)"
  )
}

export const shortFlags: ReadonlyMap<string, FlagKey> = new Map([
  ["-m", "module"],
  ["-r", "redirects"],
  ["-t", "tee"]
])

export const Flags = Schema.Struct({ ...torchrunFlags, ...regroupFlags })
export type Flags = typeof Flags.Type
export type FlagKey = keyof Flags

export const flagName = (key: string): string => `--${key.replace(/[A-Z]/g, (letter) => `-${letter.toLowerCase()}`)}`
