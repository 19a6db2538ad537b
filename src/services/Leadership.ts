import * as Context from "effect/Context"
import * as Effect from "effect/Effect"

/**
 * Whether this node still speaks for its attempt. It is asked just before a checkpoint is committed, so that a node
 * which was cut off commits none. A job on one node always does.
 */
export class Leadership extends Context.Reference<Leadership>()("effect-regroup/Leadership", {
  defaultValue: (): { readonly holds: Effect.Effect<boolean> } => ({ holds: Effect.succeed(true) })
}) {}
