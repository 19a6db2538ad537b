import * as Schema from "effect/Schema"

export const Exception = Schema.Struct({ summary: Schema.String, traceback: Schema.String })

/**
 * The rank entered a collective, exited or was asked for its stack inside the `except` or `finally` block of this
 * exception, which it may yet survive. Without `exception`, it has left the block, or keeps training inside it.
 */
const Handling = Schema.TaggedStruct("Handling", { exception: Schema.optional(Exception) })

/** A thread or a child process of the rank died, `age` milliseconds ago. The rank may not need it. */
export const Died = Schema.TaggedStruct("Died", {
  kind: Schema.Literal("thread", "process"),
  /** The thread's name, or the child's script. It may be empty. */
  name: Schema.String,
  /** The child's own `RANK`, where another launcher inside the rank gave it one. */
  innerRank: Schema.optional(Schema.String),
  age: Schema.NonNegativeInt,
  exception: Exception
})
export type Died = typeof Died.Type

/** What blocks a rank, when that is not another rank. */
export const Hold = Schema.Union(
  Schema.TaggedStruct("LockFile", { path: Schema.String }),
  /** The script is over, and the process waits for its threads or children. */
  Schema.TaggedStruct("Exit", {}),
  /** The rank waits on a queue, an event or a future of a thread that died. `name` is the thread's. */
  Schema.TaggedStruct("DeadThread", { name: Schema.String })
)
export type Hold = typeof Hold.Type

/** Says what blocks the rank, in place of any earlier `Held`. Without `by`, nothing does any more. */
const Held = Schema.TaggedStruct("Held", { by: Schema.optional(Hold) })

export const fromWorker = [Handling, Died, Held] as const
