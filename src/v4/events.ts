import type * as Duration from "effect4/Duration"
import type * as Schema from "effect4/Schema"
import * as Core from "../index.js"
import { translateSchema } from "./bridge/translateSchema.js"
import * as Errors from "./errors.js"
import type * as Shapes from "./shapes.js"

const errors = new Map(Core.JobError.members.map(({ _tag, ast }) => [ast, Errors[_tag]]))

/** Everything that happens to a job. */
export type JobEvent = Shapes.JobEvent<Duration.Duration, Errors.JobError>
export const JobEvent = translateSchema(Core.JobEvent.ast, (ast) => errors.get(ast)) as Schema.Codec<JobEvent, unknown>

/** An event, and when this node recorded it, in milliseconds since the epoch. */
export type JournalEntry = JobEvent & { readonly at: number }
