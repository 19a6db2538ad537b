import * as Schema from "effect/Schema"

const Name = Schema.String.pipe(Schema.maxLength(200))

/**
 * A warm rank is about to import a module that was prepared with another value of this variable. With `alone` it has
 * met no other rank yet, and starts again cold by itself. Otherwise it waits to be stopped.
 */
export const Stale = Schema.TaggedStruct("Stale", { module: Name, variable: Name, alone: Schema.Boolean })

export const fromWorker = [Stale] as const
