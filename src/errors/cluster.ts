import * as Schema from "effect/Schema"
import { Ranks } from "./fields.js"
import { formatRanks } from "./format.js"

/** An agent died or was cut off. */
export class NodeLostError extends Schema.TaggedError<NodeLostError>()("NodeLostError", {
  ranks: Ranks,
  node: Schema.String,
  reason: Schema.String
}) {
  override get message(): string {
    return `the node ${this.node}, with ${formatRanks(this.ranks)}, was lost: ${this.reason}`
  }
}

/** The store that holds the job's membership cannot be reached. */
export class StoreLostError extends Schema.TaggedError<StoreLostError>()("StoreLostError", {
  ranks: Ranks,
  endpoint: Schema.String,
  reason: Schema.String
}) {
  override get message(): string {
    return `the rendezvous store at ${this.endpoint} was lost: ${this.reason}`
  }
}

/** This node may not join the job: its secret, node rank or settings do not fit. */
export class RendezvousRefusedError extends Schema.TaggedError<RendezvousRefusedError>()("RendezvousRefusedError", {
  ranks: Ranks,
  reason: Schema.String
}) {
  override get message(): string {
    return `this node cannot join the job: ${this.reason}`
  }
}

export const ClusterError = Schema.Union(NodeLostError, StoreLostError, RendezvousRefusedError)
export type ClusterError = typeof ClusterError.Type
export const isClusterError: (value: unknown) => value is ClusterError = Schema.is(ClusterError)
