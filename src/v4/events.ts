import type { JobError } from "./errors.js"
import type * as Shapes from "./shapes.js"

/** Everything that happens to a job. */
export type JobEvent = Shapes.JobEvent<JobError>

/** An event, and when this node recorded it, in milliseconds since the epoch. */
export type JournalEntry = JobEvent & { readonly at: number }
