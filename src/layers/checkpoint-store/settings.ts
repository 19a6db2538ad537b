import type { Retention } from "./retention.js"

export interface CheckpointOptions extends Retention {
  /** Where checkpoints are kept. Every node must see it under this path. */
  readonly directory?: string | undefined
  /** Record each file's SHA-256, so that resuming notices a change that keeps the size. */
  readonly hashes?: boolean | undefined
  /** Set a checkpoint aside once this many attempts in a row have failed from it. */
  readonly rollbackAfter?: number | undefined
}

export interface FolderOptions extends CheckpointOptions {
  /** What the nodes of one job have in common, and no other job has. By default, the id of a job of several nodes. */
  readonly job?: string | undefined
}
