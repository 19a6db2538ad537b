import type * as Duration from "effect/Duration"
import type * as Effect from "effect/Effect"

/** What each rank runs. Its arguments are `ProcessOptions.args`. */
export type Program =
  /** `<interpreter> -u [-m] <target>`; `run-path` goes through `runpy.run_path`. */
  | {
      readonly _tag: "Python"
      readonly interpreter: string
      readonly mode: "script" | "module" | "run-path"
      readonly target: string
    }
  /** A JavaScript or TypeScript file, under the Node that runs the supervisor. */
  | { readonly _tag: "Node"; readonly file: string }
  /** Any executable, looked up in `PATH`. */
  | { readonly _tag: "Executable"; readonly command: string }

/** torchrun's code for a choice of streams: 0 none, 1 standard output, 2 standard error, 3 both. */
type Streams = 0 | 1 | 2 | 3

/** One choice for all ranks, or one for each local rank named. */
export type StreamsByRank = Streams | Readonly<Record<number, Streams>>

export type NumaBinding = "node" | "socket" | "exclusive" | "core-complex"

/** A line that a worker process wrote. */
export interface OutputLine {
  readonly rank: number
  readonly attempt: number
  readonly stream: "stdout" | "stderr"
  /** Read as UTF-8, without its line ending. A line that was drawn over, as by a progress bar, comes as it ended. */
  readonly line: string
}

/**
 * Where the text of worker processes goes: to this process's own streams, nowhere, to Effect's logger, or line by line
 * to a function. The run folder gets every byte whatever is chosen.
 *
 * @example
 * ```ts
 * import { Console, Effect } from "effect"
 * import { launch, type Output } from "effect-regroup"
 *
 * const output: Output = ({ line, rank }) => Console.log(`[${rank}] ${line}`)
 * await Effect.runPromise(launch({ command: "echo", args: ["hello"] }, { output })) // prints: [0] hello
 * ```
 */
export type Output =
  | "inherit"
  | "discard"
  | "logger"
  // biome-ignore lint/suspicious/noConfusingVoidType: a plain function may return nothing.
  | ((line: OutputLine) => Effect.Effect<unknown> | void)

/** What the console shows. The run folder gets every byte whatever is chosen here. */
interface OutputOptions {
  /** `inherit` unless given. With any other, the console shows nothing. */
  readonly output?: Output | undefined
  /** Streams kept off the console. */
  readonly redirects?: StreamsByRank | undefined
  /** Streams shown with a prefix. It wins over `redirects`. */
  readonly tee?: StreamsByRank | undefined
  /** The only local ranks shown. */
  readonly localRanksFilter?: ReadonlyArray<number> | undefined
  /** Teed lines that hold one of these are copied to the attempt's `filtered_stdout.log`. */
  readonly duplicateStdoutFilters?: ReadonlyArray<string> | undefined
  readonly duplicateStderrFilters?: ReadonlyArray<string> | undefined
  /** The prefix of teed lines. It knows `${role_name}`, `${rank}`, `${local_rank}` and `${hostname}`. */
  readonly prefixTemplate?: string | undefined
}

export interface ProcessOptions extends OutputOptions {
  readonly program: Program
  readonly args?: ReadonlyArray<string> | undefined
  /** Whether `${local_rank}` in `args` is replaced, as torchrun does. Off unless given. */
  readonly rankMacro?: boolean | undefined
  /** Python ranks snapshot and resume Trainer and Lightning. */
  readonly autoResume?: boolean | undefined
  /** The job may be rolled back, so `autoResume` must not take the framework's newer checkpoints. */
  readonly rollsBack?: boolean | undefined
  /** Added to the supervisor's own environment. */
  readonly env?: Readonly<Record<string, string>> | undefined
  /** Replaces variables that Regroup sets for each rank, such as `LOCAL_RANK`. */
  readonly rankEnv?: Readonly<Record<string, string>> | undefined
  /** Signals that are meant for the supervisor, and that a scheduler may send to the ranks too. */
  readonly ignoredSignals?: ReadonlyArray<string> | undefined
  /** The most bytes in each log. Its start and its end are kept. */
  readonly maxLogSize?: number | undefined
  readonly cwd?: string | undefined
  /** Where `attempt_<n>/<rank>/` goes. Without it no file is kept. */
  readonly runDir?: string | undefined
  /** `default` unless given. */
  readonly role?: string | undefined
  /** Only for `TORCHELASTIC_MAX_RESTARTS`: the restart schedule decides. */
  readonly maxRestarts?: number | undefined
  /** Only for `TORCHELASTIC_SIGNALS_TO_HANDLE`. */
  readonly signalsToHandle?: string | undefined
  /** Every rank gets `LOCAL_RANK=0` and one entry of `CUDA_VISIBLE_DEVICES`. */
  readonly virtualLocalRank?: boolean | undefined
  readonly numaBinding?: NumaBinding | undefined
  /** Whether ranks must say `Ready` within the startup timeout. Off unless given. */
  readonly mustBeReady?: boolean | undefined
  /** Whether Effect workers log and trace through this process's logger and Tracer. On unless given. */
  readonly telemetry?: boolean | undefined
  /** The grace period when a scope closes without `stop`, as on an interrupt. 30 seconds unless given. */
  readonly grace?: Duration.DurationInput | undefined
}
