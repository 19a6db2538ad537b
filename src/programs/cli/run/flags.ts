/**
 * Every flag of `regroup run`: the table of settings, and the flags here, which only the command has. The key gives the
 * name: `nprocPerNode` is `--nproc-per-node`.
 */
import * as Duration from "effect/Duration"
import * as Schema from "effect/Schema"
import { allSettings, type Setting } from "../../../services/Settings.js"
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

const torchrunOwn = {
  nnodes: defaulted("N|MIN:MAX", Values.Nodes, { min: 1, max: 1 }, "Number of nodes (1)"),
  nprocPerNode: optional("N", Values.WorkerCount, "Workers on this node: a number, auto, cpu, gpu, xpu or npu (1)"),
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
    Values.stopSignals,
    "Signals that stop the job (SIGTERM,SIGINT,SIGHUP,SIGQUIT)"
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

const regroupOwn = {
  nodeTimeout: defaulted("TIME", Values.Timeout, Duration.seconds(10), "Silence after which a node is lost (10s)"),
  stopOn: defaulted("SIG,...", Values.Signals, [], "Take these signals, such as SIGUSR1, for a pre-emption"),
  stopBefore: defaulted("TIME", Values.Timeout, Duration.infinity, "Stop this long before Slurm's time limit (off)"),
  requeue: toggle("Have Slurm requeue the job after either of those"),
  noAuth: toggle("Let nodes join without the shared secret"),
  rankTable: optional("FILE", Values.Name, "Start one worker for each device in this Ascend rank table"),
  replicaSize: optional("N", Values.integer(1), "The devices that one model replica needs"),
  restoreRanks: optional("N,...", Values.RestoreRanks, "The ranks that make up one replica"),
  shardGroups: optional("FILE", Values.Name, "The groups of ranks that hold the same shard"),
  faultFile: optional("FILE", Values.Name, "Names the faulty devices; read before each attempt"),
  serverId: optional("ID", Values.Name, "This server in the rank table")
}

const fromTable = (flag: Setting["flag"]): Record<string, Described> =>
  Object.fromEntries(
    allSettings.filter((row) => row.flag === flag).map(({ form, help, name }) => [name, { takes: form.takes, help }])
  )

const { nnodes, nprocPerNode, ...laterInHelp } = torchrunOwn

/** These also have an underscore spelling, a `PET_` variable, and may be cut to a unique prefix. */
export const torchrunFlags: Record<string, Described> = {
  nnodes,
  nprocPerNode,
  ...fromTable("torchrun"),
  ...laterInHelp
}

/** These are spelled in full. */
export const regroupFlags: Record<string, Described> = { ...fromTable(undefined), ...regroupOwn }

export const allFlags: Readonly<Record<string, Described>> = { ...torchrunFlags, ...regroupFlags }

export const shortFlags: ReadonlyMap<string, FlagKey> = new Map([
  ["-m", "module"],
  ["-r", "redirects"],
  ["-t", "tee"]
])

/** The flags that are not in the table of settings. */
export const Flags = Schema.Struct({ ...torchrunOwn, ...regroupOwn })
export type Flags = typeof Flags.Type
export type FlagKey = keyof Flags

/** The signals of `--stop-on` that only the supervisor may heed. Slurm can send them to every process, which they would kill. */
export const ignoredSignals = ({ stopOn }: Flags): ReadonlyArray<NodeJS.Signals> =>
  stopOn.filter((name) => !Values.stopSignals.includes(name))
