import * as Schema from "effect/Schema"

const Name = Schema.String.pipe(Schema.maxLength(200))

/**
 * A warm rank is about to import a module that its template loaded under another value of this environment variable.
 * With `alone`, the rank has not yet communicated with another, and restarts itself cold. Otherwise it waits to be
 * stopped.
 */
const Stale = Schema.TaggedStruct("Stale", { module: Name, variable: Name, alone: Schema.Boolean })

export const fromWorker = [Stale] as const
