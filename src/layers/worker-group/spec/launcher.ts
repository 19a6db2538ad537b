import type { Server } from "node:net"
import * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"
import type { WorkerGroupStartupFailedError } from "../../../errors/worker.js"
import type { Attempt, Verdict } from "../../../services/Attempt.js"

/*
 * How a rank's process comes to be: spawned, forked from a template, or kept from the last attempt. All else (its
 * messages, output, inspection and teardown) is the same for each, and is NodeWorkerGroup's.
 */

export type Environment = Readonly<Record<string, string>>

export interface Command {
  readonly command: string
  readonly args: ReadonlyArray<string>
  /** The whole environment. */
  readonly env: Environment
}

/** A rank to start, with the command that starts it cold. */
export interface RankSpec extends Command {
  readonly rank: number
  readonly localRank: number
  /** The program's own arguments: the end of `args`. */
  readonly programArgs: ReadonlyArray<string>
  /** The CPUs that `command` binds the rank to, if any. */
  readonly cpus: ReadonlyArray<number> | undefined
}

/** The paths of two named pipes, which a process opens for writing as its standard streams. */
export interface PipePair {
  readonly stdout: string
  readonly stderr: string
}

export interface ExitStatus {
  readonly code: number | null
  readonly signal: string | null
}

export interface HostedProcess {
  /** It leads a session of its own. */
  readonly pid: number
  /** They are read while the process is a rank, and taken back when the rank has been stopped. */
  readonly pipes: PipePair
  /** Succeeds once the process has ended, and at once ever after. */
  readonly exit: Effect.Effect<ExitStatus>
}

export interface RankProcess extends HostedProcess {
  readonly warm: boolean
  readonly onTrial: boolean
  /**
   * Asked of a living rank after `Teardown` is sent, when a restart follows. True leaves the process running, for the
   * launcher to hand out again: it must be spared by then, and must connect anew. Teardown waits for the answer, for
   * the grace period at most.
   */
  readonly survives?: ((verdict: Verdict) => Effect.Effect<boolean>) | undefined
}

/** What a launcher has to work with. It lasts as long as the job. */
export interface ProcessHost {
  /** A private folder, removed with the job. */
  readonly folder: string
  /** Listens on a socket in `folder` until the scope closes, and makes the socket again if it is deleted. */
  readonly listen: (server: Server, path: string) => Effect.Effect<void, Error, Scope.Scope>
  /** What all the job's processes share. A process started with it cannot outlive the job. */
  readonly env: Environment
  readonly takePipes: (count: number) => Effect.Effect<ReadonlyArray<PipePair>, WorkerGroupStartupFailedError>
  /** Returns a pair whose process has ended without ever being a rank. */
  readonly takeBack: (pipes: PipePair) => void
  /** Starts a process in its own session, with the supervisor's standard input. */
  readonly spawn: (command: Command, pipes: PipePair) => Effect.Effect<HostedProcess, WorkerGroupStartupFailedError>
  /**
   * Teardown ends every process of the job, except the sessions that are spared: a template's, a standby's, a
   * survivor's. The function returned takes that back. The end of the job spares none.
   */
  readonly spare: (pid: number) => () => void
}

/** Takes a pair of pipes for each spec. */
export const assignPipes = (host: ProcessHost, specs: ReadonlyArray<RankSpec>) =>
  Effect.map(host.takePipes(specs.length), (pairs) =>
    pairs.flatMap((pipes, index) => (specs[index] ? [{ pipes, spec: specs[index] }] : []))
  )

/** Makes a process a rank. From then on its output is read, even if the start of the others fails or is interrupted. */
export type Enrol = (spec: RankSpec, process: RankProcess) => Effect.Effect<void, WorkerGroupStartupFailedError>

export interface Launcher {
  /** Enrols one process for each spec, as soon as it has it. The scope is the attempt's, and closes after teardown. */
  readonly start: (
    attempt: Attempt,
    specs: ReadonlyArray<RankSpec>,
    enrol: Enrol
  ) => Effect.Effect<void, WorkerGroupStartupFailedError, Scope.Scope>
  /** Gets ready for a first start of ranks much like these, on a node that joins a running job. */
  readonly prepare?: ((specs: ReadonlyArray<RankSpec>) => Effect.Effect<void>) | undefined
  /** Hears that a rank of the running attempt has said `Ready`. */
  readonly ready?: (() => void) | undefined
  /** Hears the verdict before teardown, which waits for it. */
  readonly decided?: ((verdict: Verdict) => Effect.Effect<void>) | undefined
}

/** Makes a job's launcher, given the plain one to fall back on. */
export type MakeLauncher<R = never> = (
  host: ProcessHost,
  cold: Launcher
) => Effect.Effect<Launcher, never, R | Scope.Scope>
