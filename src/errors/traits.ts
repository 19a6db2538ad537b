import type { JobError } from "./job.js"
import { finalWords, hints, isCasualtyText, lastWords, signatureIn, timeoutIn } from "./signatures.js"
import type { UserExceptionWithTraceback, WorkerExitedError } from "./worker.js"

/** The kind of cause, which tells a program or a person where to look. */
export type Category =
  "user-code" | "out-of-memory" | "hardware" | "hang" | "network" | "storage" | "numerical" | "preemption" | "unknown"

/** How Regroup treats the errors of one tag. */
interface Traits {
  /** `policy` asks the restart schedule. `never` ends the job, because no restart can mend the cause. */
  readonly retry: "policy" | "never"
  /** The error only follows from another failure, so the watchdog waits for that one to be reported. */
  readonly isCasualty?: true
  /**
   * An exception that a rank was handling may be the real cause. `hang`: look at the blamed ranks. `collective`: look at
   * every rank. `late`: look at the blamed ranks, or at every rank if none is blamed.
   */
  readonly symptom?: "hang" | "collective" | "late"
  /** The fault is a node's: its agent was `lost`, or it may be `unfit` to go on. */
  readonly node?: "lost" | "unfit"
  /** The checkpoint from which the attempt resumed cannot be the cause, so this does not count toward a rollback. */
  readonly sparesCheckpoint?: true
  /** The blamed ranks are healthy, so in-place recovery keeps them. */
  readonly sparesBlamedRanks?: true
  /** Its restart can be free for a reason of its own, so a free restart does not show that a warm start failed. */
  readonly mayBeFree?: true
}

/** The check that fails when a loss has diverged. */
export const lossCheck = "finite loss"

/** The category of a known signature, or of a lost peer that reported no cause of its own. */
const categoryOfText = (text: string): Category | undefined => {
  const known = signatureIn(text)?.category
  if (known !== undefined || !isCasualtyText(text)) return known
  return timeoutIn(text) === undefined ? "network" : "hang"
}

const categoryOfHint = (hint: string | undefined) => Object.values(hints).find(({ text }) => text === hint)?.category

/** An exception that a worker reports with `Fail` has no hint, so its text is read here. */
const categoryOfException = (error: UserExceptionWithTraceback): Category =>
  categoryOfHint(error.hint) ?? categoryOfText(finalWords(error)) ?? "user-code"

const categoryOfExit = (error: WorkerExitedError): Category => {
  const known = error.hint === undefined ? categoryOfText(lastWords(error)) : categoryOfHint(error.hint)
  return known ?? (isOwnExit(error) ? "user-code" : "unknown")
}

/** Whether the program chose to exit. A code above 128 is a shell's way to pass a signal on. */
export const isOwnExit = ({ code, signal }: WorkerExitedError): boolean => signal === null && (code ?? 0) <= 128

type ByTag = { [Member in JobError as Member["_tag"]]: Member }

type Table = { readonly [Tag in keyof ByTag]: Traits & { readonly category: (error: ByTag[Tag]) => Category } }

const table: Table = {
  UserExceptionWithTraceback: { category: categoryOfException, retry: "policy" },
  WorkerExitedError: { category: categoryOfExit, retry: "policy" },
  WorkerHealthCheckTimeoutError: { category: () => "hang", retry: "policy", symptom: "hang" },
  WorkerHealthCheckFailedError: {
    // A device check blames no rank. A worker's own check may be about anything.
    category: ({ check, failure, ranks }) =>
      check === lossCheck
        ? "numerical"
        : (signatureIn(failure)?.category ?? (ranks.length === 0 ? "hardware" : "unknown")),
    retry: "policy",
    node: "unfit",
    mayBeFree: true
  },
  SectionTimeoutError: { category: () => "hang", retry: "policy", symptom: "hang" },
  WorkerGroupStartupTimeoutError: { category: () => "hang", retry: "policy", symptom: "hang" },
  // It is free when a warm rank has found a module stale.
  WorkerGroupStartupFailedError: { category: () => "unknown", retry: "policy", mayBeFree: true },

  CollectiveTimeoutError: { category: () => "hang", retry: "policy", symptom: "late" },
  BroadcastCollectiveTimeoutError: { category: () => "hang", retry: "policy", symptom: "late" },
  CollectiveMismatchError: { category: () => "user-code", retry: "policy", symptom: "collective" },
  CollectiveAbortedError: { category: () => "unknown", retry: "policy", isCasualty: true },
  CollectiveUsageError: { category: () => "user-code", retry: "policy" },
  // The rank that reports it is alive, and its device was most likely waiting for a peer.
  StreamSyncTimeoutError: { category: () => "hang", retry: "policy", sparesBlamedRanks: true },
  StreamSyncFailedError: { category: ({ cause }) => categoryOfText(cause) ?? "unknown", retry: "policy" },

  CheckpointManagerInitializationError: { category: () => "storage", retry: "never", sparesCheckpoint: true },
  CheckpointWriteError: { category: () => "storage", retry: "policy", sparesCheckpoint: true },
  CheckpointReadError: { category: () => "storage", retry: "policy" },

  // The job may ask for too many devices, or the machine may have lost one.
  InsufficientClusterResourcesError: { category: () => "unknown", retry: "never" },
  RankTableError: { category: () => "user-code", retry: "never" },

  NodeLostError: { category: () => "network", retry: "policy", node: "lost", sparesCheckpoint: true, mayBeFree: true },
  StoreLostError: { category: () => "network", retry: "never", sparesCheckpoint: true },
  RendezvousRefusedError: { category: () => "user-code", retry: "never" },
  JobInterruptedError: { category: () => "preemption", retry: "never" }
}

export const traitsOf = (error: JobError): Traits => table[error._tag]

/** The type parameter shows the compiler that the row fits the error. */
const categoryIn = <Tag extends keyof ByTag>(tag: Tag, error: ByTag[Tag]) => table[tag].category(error)

export const categoryOf = (error: JobError): Category => categoryIn(error._tag, error)
