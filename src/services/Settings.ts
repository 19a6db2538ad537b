/**
 * The table of settings. A row gives a setting its flag, its variable, its `Config`, its option and its line in the
 * help: the row `hangWarn` is `--hang-warn`, `REGROUP_HANG_WARN` and the option `hangWarn`. A row's comment is what an
 * editor shows for the option.
 */
import * as Either from "effect/Either"
import * as Option from "effect/Option"
import * as Record from "effect/Record"
import { badValue, type InputError } from "../errors/settings.js"
import * as Forms from "./settings/forms.js"

interface Traits {
  /** The name from which the flag and the variable are made, where it is not the option's. */
  readonly name?: string
  /** `torchrun`: torchrun has the same flag, so it also has torchrun's spellings. `none`: only `launch` has it. */
  readonly flag?: "torchrun" | "none"
  /** A further variable from which torchrun reads the value. */
  readonly torchrunVariable?: string
  /** The default of `launch`, where it is not the command's. */
  readonly launchDefault?: string
  /**
   * `launch` does not read it from `Config`, which holds for every job of an application: two jobs could not share the
   * value, or it deletes checkpoints or runs a command.
   */
  readonly notInConfig?: true
}

interface Row<A = unknown, I = unknown, T = unknown> extends Traits {
  readonly form: Forms.Form<A, I, T>
  readonly default: A
  readonly help: string
}

/** The default is written as a user would write it, and the help shows it so. */
const row = <A, I, T>(form: Forms.Form<A, I, T>, fallback: string, help: string, traits?: Traits): Row<A, I, T> => ({
  form,
  default: Option.getOrThrow(Forms.read(form, fallback)),
  help: form.takes === undefined || fallback === "" ? help : `${help} (${fallback})`,
  ...traits
})

/** A setting that has no default. */
const optional = <A, I, T>(form: Forms.Form<A, I, T>, help: string, traits?: Traits): Row<A | undefined, I, T> => ({
  form,
  default: undefined,
  help,
  ...traits
})

const {
  choice,
  countOr,
  integer,
  integers,
  LearnedTimeout,
  ListenAddress,
  nonEmptyText,
  Restarts,
  Share,
  Size,
  Switch,
  text,
  Time,
  Timeout
} = Forms

/** What the watchdog enforces. `RuleWatchdog.layer` takes these too. */
export const watchdogRows = {
  /** How often health checks run, and a worker process gives a sign of life. 1 second by default. */
  monitorInterval: row(Timeout, "1s", "How often a rank gives a sign of life", { flag: "torchrun" }),
  /** The grace period between asking the workers to stop and forcing them. 30 seconds by default. */
  shutdownTimeout: row(Time, "30s", "Grace before SIGKILL", {
    flag: "torchrun",
    torchrunVariable: "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
  }),
  /** When to name late and silent ranks in a warning. 60 seconds by default. */
  hangWarn: row(Timeout, "60s", "Name late ranks and show their stacks after this long"),
  /** How long a collective may wait for its last rank, or `auto` to learn that. Off by default. */
  collectiveTimeout: row(LearnedTimeout, "off", "Fail when a collective has waited this long, or auto"),
  /** How long the ranks may take to be ready. 15 minutes by default. */
  startupTimeout: row(Timeout, "15m", "For nodes, rank tables and library workers to be ready"),
  /** How long ranks may wait for one another in PyTorch's `init_process_group`. Off by default. */
  initTimeout: row(Timeout, "off", "For ranks to meet in init_process_group"),
  /** How long a rank may give no sign of life. Off by default. */
  healthCheckTimeout: row(Timeout, "off", "Fail when a rank gives no sign of life"),
  /** How long a rank may neither report nor finish a collective, or `auto` to learn that. Off by default. */
  progressTimeout: row(LearnedTimeout, "off", "Fail when there is no progress for this long, or auto"),
  /** How long all the worker processes may print nothing. Off by default. */
  outputTimeout: row(Timeout, "off", "Fail when there is no output for this long"),
  /** Exit codes after which there is no restart. */
  fatalExitCodes: row(integers(1, 255), "", "Never restart on these exit codes"),
  /** End the job after this many failures in a row that are alike, with no progress between them. Off by default. */
  giveUpAfter: row(countOr("off"), "off", "End after N alike failures with no progress between"),
  /** What a reported loss that stays not finite does. By default it is only warned of. */
  onNan: row(choice("MODE", "warn", "fail", "rollback"), "warn", "For a loss that diverges: warn, fail or rollback"),
  /** The share of the steps' time that snapshots may take. 0.03 by default. */
  snapshotOverhead: row(Share, "3%", "The share of step time that snapshots may take"),
  /** How often a snapshot goes to disk. 10 minutes by default. */
  persistEvery: row(Timeout, "10m", "How often a snapshot goes to disk")
}

/** The fields of the option `checkpoints`. */
export const checkpointRows = {
  /** Where checkpoints are kept. Every node must see it under this path. By default it is in the run folder. */
  directory: optional(text("DIR"), "Where checkpoints go (in the run folder)", { name: "checkpointDir" }),
  /** How many to keep besides the latest, if that is not among them. All by default. */
  keep: row(countOr("all"), "all", "Keep the best N checkpoints, and the latest", { name: "keepCheckpoints" }),
  /** The metric that ranks checkpoints. The folder remembers it. Without one, newer is better. */
  score: optional(text("METRIC"), "The metric that ranks checkpoints", { name: "checkpointScore" }),
  /** Which end of the score is best. By default, as the folder has it for this score, or else `max`. */
  order: optional(choice("ORDER", "max", "min"), "Whether the best score is max (at first) or min", {
    name: "checkpointOrder"
  }),
  /** Record each file's SHA-256, so that resuming notices a change that keeps the size. */
  hashes: row(Switch, "off", "Store each file's SHA-256, and check it on resuming", { name: "checkpointHashes" }),
  /** Set a checkpoint aside once this many attempts in a row have failed from it. Off by default. */
  rollbackAfter: row(countOr("off"), "off", "Set a checkpoint aside after N failures from it")
}

/** What decides how a job is put together. */
export const jobRows = {
  /** A folder for the job's events, result, logs and checkpoints. Naming it again resumes. None by default. */
  runDir: optional(nonEmptyText("DIR"), "The exact folder for this run; naming it again resumes", {
    notInConfig: true
  }),
  /** The number of ranks on this node. 1 by default. */
  worldSize: row(integer(1, 100_000), "1", "Ranks on this node", { flag: "none" }),
  /**
   * `in-place`: survivors keep their processes and retained layers, and only lost ranks are replaced. `one-for-one`:
   * only the failed rank starts again, and the others are not even interrupted.
   */
  recovery: row(choice("MODE", "restart", "in-place", "one-for-one"), "restart", "Which ranks a restart replaces", {
    flag: "none"
  }),
  /** How many restarts are allowed. None by default. */
  restart: row(Restarts, "0", "Restarts of the whole group; -1 for no limit", {
    name: "maxRestarts",
    flag: "torchrun"
  }),
  /** With a number in `restart`, only the restarts within this time count against it. Off by default. */
  restartWindow: row(Timeout, "off", "Count only the restarts within this time"),
  /** With a number in `restart`, the longest pause between attempts that keep failing early. Off by default. */
  restartBackoff: row(Time, "5s", "The longest pause between quick failures", { launchDefault: "off" }),
  /** Which starts of Python ranks are warm: restarts (`auto`, the default), the first start too (`on`), or none. */
  warm: row(choice("MODE", "auto", "on", "off"), "auto", "Warm starts: auto (restarts), on (all) or off"),
  /** Snapshot and resume Python scripts that use Trainer or Lightning, unchanged. Off by default. */
  autoResume: row(Switch, "off", "Snapshot and resume Trainer and Lightning scripts"),
  /** A shell command that must pass on this node before each attempt. */
  deviceCheck: optional(nonEmptyText("COMMAND"), "Must pass on a node before each attempt", { notInConfig: true }),
  /** Do not check the visible GPUs with `nvidia-smi` before each attempt of a Python job. */
  noGpuCheck: row(Switch, "off", "Do not check the visible GPUs with nvidia-smi"),
  /** A shell command for each failure, restart, hang, divergence and end. It gets JSON on standard input. */
  onEvent: optional(nonEmptyText("COMMAND"), "Run for each failure, restart, hang and end", { notInConfig: true }),
  /** The most bytes in each log of a worker process. Its start and its end are kept. Off by default. */
  maxLogSize: row(Size, "off", "Keep only the start and the end of a longer log"),
  /** Serve Prometheus metrics on this port of loopback, or at `ADDRESS:PORT`. Off by default. */
  metricsPort: row(ListenAddress, "off", "Serve Prometheus metrics, on loopback by default", { notInConfig: true })
}

type Rows = Readonly<Record<string, Row>>

type ValuesOf<R extends Rows> = { readonly [K in keyof R]: R[K]["default"] }

/** The options that some rows give, in Effect's own types, so that a program can pass one on to Effect. */
export type OptionsOf<R extends Rows> = { readonly [K in keyof R]?: R[K]["form"]["Input"] | undefined }

/** The same options as a function takes them: also in the command's spellings, such as `"90s"`, `"off"` and `"all"`. */
export type InputsOf<R extends Rows> = { readonly [K in keyof R]?: R[K]["form"]["Input" | "Text"] | undefined }

/** The deadlines and rules of a job. An infinite duration turns one off. */
export type Settings = ValuesOf<typeof watchdogRows>

export interface JobSettings extends Settings, ValuesOf<typeof jobRows> {
  readonly checkpoints: ValuesOf<typeof checkpointRows>
}

/** A row, with its names. */
export interface Setting extends Row {
  readonly name: string
  /** The option's path among the options of `launch`, such as `checkpoints.keep`. */
  readonly option: string
}

const named = (rows: Rows, parent = "", traits?: Traits): ReadonlyArray<Setting> =>
  Object.entries(rows).map(([key, row]) => ({ name: key, ...traits, ...row, option: `${parent}${key}` }))

export const allSettings: ReadonlyArray<Setting> = [
  ...named(jobRows),
  ...named(watchdogRows),
  ...named(checkpointRows, "checkpoints.", { notInConfig: true })
]

/** `read` gives what the row's own form has read, so each key has its row's type. TypeScript cannot follow that. */
const readRows = <R extends Rows>(rows: R, read: (row: Row, key: string) => Either.Either<unknown, InputError>) =>
  Either.all(Record.map<string, Row, ReturnType<typeof read>>(rows, read)) as Either.Either<ValuesOf<R>, InputError>

/** What a user gave for a setting, and in which flag, variable or option. */
export interface Given {
  readonly origin: string
  readonly input: unknown
}

/** Checks what was given, by the settings' names, and fills in the defaults. */
export const readSettings = (given: ReadonlyMap<string, Given>): Either.Either<JobSettings, InputError> => {
  const read = ({ default: fallback, form, name }: Row, key: string) => {
    const found = given.get(name ?? key)
    if (found === undefined) return Either.right(fallback)
    return Either.fromOption(Forms.read(form, found.input), () => badValue(found.origin, form.expected, found.input))
  }
  return Either.map(
    Either.all([readRows(watchdogRows, read), readRows(jobRows, read), readRows(checkpointRows, read)]),
    ([watchdog, job, checkpoints]) => ({ ...watchdog, ...job, checkpoints })
  )
}

/**
 * For a layer that has no way to fail. It takes every spelling, but checks no range, so a deadline may be zero. Like
 * `Duration.decode`, it throws for what it cannot read at all.
 */
export const decodeOptions = <R extends Rows>(rows: R, options: InputsOf<R> = {}): ValuesOf<R> =>
  readRows(rows, ({ default: fallback, form }, key) => {
    const input = options[key]
    if (input === undefined || input === null) return Either.right(fallback)
    return Either.fromOption(form.decode(input), () => badValue(key, form.expected, input))
  }).pipe(Either.getOrThrowWith(({ message }) => new TypeError(message)))

export const defaultSettings: Settings = decodeOptions(watchdogRows)
