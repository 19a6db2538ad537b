import type * as Effect from "effect/Effect"
import * as Schema from "effect/Schema"
import type * as Scope from "effect/Scope"
import { Millis, Rank, Ranks, SharedStack } from "../errors/fields.js"
import { JobError } from "../errors/job.js"

/** A node's share of an attempt: `size` ranks from `firstRank` on. */
export const NodeShare = Schema.Struct({ host: Schema.String, firstRank: Rank, size: Schema.NonNegativeInt })
export type NodeShare = typeof NodeShare.Type

/** Where the launcher serves PyTorch's store, at the master's address. */
export interface TorchStore {
  readonly port: number
  /** A free port, on which rank 0 hosts the store if its torch speaks another protocol. */
  readonly fallbackPort: number
}

/** One try at the job, as one node sees it. */
export interface Attempt {
  readonly runId: string
  /** Counts every attempt of the run folder, from 0. */
  readonly number: number
  /** The restarts that this job has spent; free ones and earlier jobs in the folder do not count. */
  readonly restarts: number
  readonly worldSize: number
  /** In rank order. */
  readonly nodes: ReadonlyArray<NodeShare>
  /** This node's place in `nodes`. */
  readonly nodeRank: number
  /** This node's global ranks, by local rank. */
  readonly ranks: ReadonlyArray<number>
  /** Where nodes have different roles: how many ranks of this node's role come before it, and how many there are. */
  readonly role?: { readonly firstRank: number; readonly worldSize: number } | undefined
  /** Where rank 0 can host PyTorch's store, if the launcher does not. Workers that are fibers have none. */
  readonly master: { readonly address: string; readonly port: number } | undefined
  /**
   * Has the first node serve an empty store until the scope closes, and tells any node where. `onRefusal` hears why a
   * client was cut off. It fails if the port cannot be had.
   */
  readonly serveTorchStore?:
    | ((onRefusal: (reason: string) => void) => Effect.Effect<TorchStore, Error, Scope.Scope>)
    | undefined
  /** The network interface that reaches the other nodes, where gloo would not choose it by itself. */
  readonly networkInterface?: string | undefined
  /** Across nodes: returns once the attempt is known to be live, and never on a node that was cut off. */
  readonly confirm?: Effect.Effect<void> | undefined
}

/** The leading node asks this of every rank, so it bisects. */
export const hostOf = ({ nodes }: Pick<Attempt, "nodes">, rank: number): string => {
  let [low, high] = [0, nodes.length]
  while (low < high) {
    const middle = (low + high) >> 1
    if ((nodes[middle]?.firstRank ?? 0) <= rank) low = middle + 1
    else high = middle
  }
  return nodes[low - 1]?.host ?? "an unknown host"
}

/** This node's share. With one-for-one recovery, a `start` is for only one of its ranks. */
export const localShare = (attempt: Attempt): Omit<NodeShare, "host"> =>
  attempt.nodes[attempt.nodeRank] ?? { firstRank: attempt.ranks[0] ?? 0, size: attempt.ranks.length }

export { SharedStack }

/** Every rank finished. `results` is in rank order; a rank that gives none has `undefined`. */
const Succeeded = Schema.TaggedStruct("Succeeded", { results: Schema.Array(Schema.Unknown) })

export const Failed = Schema.TaggedStruct("Failed", {
  /** The root cause. */
  error: JobError,
  /** The ranks that fell, or were stopped, because of it. */
  casualties: Ranks,
  /** `policy` asks the restart schedule, `never` ends the job, and `free` restarts without asking. */
  retry: Schema.Literal("policy", "never", "free"),
  stacks: Schema.Array(SharedStack),
  /** Sentences for the reader of the verdict. */
  notes: Schema.Array(Schema.String)
})
export type Failed = typeof Failed.Type

export const withNote = (outcome: Failed, note: string): Failed => ({ ...outcome, notes: [...outcome.notes, note] })

/** The workers were stopped so that the group can change size. The restart is free. */
export const Resized = Schema.TaggedStruct("Resized", { reason: Schema.String })

const Interrupted = Schema.TaggedStruct("Interrupted", {
  signal: Schema.String,
  /** The last warning of a hang, if its ranks had not moved since. */
  hang: Schema.optional(Schema.String)
})

/** How an attempt ended. */
export const Outcome = Schema.Union(Succeeded, Failed, Resized, Interrupted)
export type Outcome = typeof Outcome.Type

/** An outcome, and what follows from it. It is the same on every node. */
export const Verdict = Schema.Struct({
  outcome: Outcome,
  /** The pause before the next attempt, or null if the job ends here. */
  restartAfter: Schema.NullOr(Millis)
})
export type Verdict = typeof Verdict.Type

/** A failure that went through the restart schedule, and when, in milliseconds on the job's own clock. */
export const ChargedFailure = Schema.Struct({ error: JobError, at: Schema.Number })
export type ChargedFailure = typeof ChargedFailure.Type
