import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import type * as Scope from "effect/Scope"
import * as FileJournal from "../../../layers/journal/FileJournal.js"
import type { Journal } from "../../../services/Journal.js"
import { type CommandError, UsageError } from "../exit.js"
import type { Job } from "../run/plan.js"
import type { Meeting } from "./rendezvous.js"

export const journalLayer = (job: Job, meeting: Meeting): Layer.Layer<Journal, CommandError> =>
  Layer.mapError(
    FileJournal.layer({ directory: job.runDir, runId: job.runId, job: meeting.instance }),
    ({ message }) => new UsageError({ message })
  )

/** Starts what follows the journal besides the console. It runs before the first attempt. */
export const observe = (_job: Job): Effect.Effect<void, CommandError, Journal | Scope.Scope> => Effect.void

/** Lines that close a run, just ahead of the verdict. The journal is closed by then. */
export const epilogue = (_job: Job, _attempts: number): Effect.Effect<ReadonlyArray<string>> => Effect.succeed([])
