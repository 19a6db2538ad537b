import * as Effect from "effect/Effect"
import type * as Layer from "effect/Layer"
import type * as Scope from "effect/Scope"
import * as MemoryJournal from "../../../layers/journal/MemoryJournal.js"
import type { Journal } from "../../../services/Journal.js"
import type { CommandError } from "../exit.js"
import type { Job } from "../run/plan.js"
import type { Meeting } from "./rendezvous.js"

export const journalLayer = (job: Job, _meeting: Meeting): Layer.Layer<Journal, CommandError> =>
  MemoryJournal.layer({ runId: job.runId, write: () => Effect.void })

/** Starts what follows the journal besides the console. It runs before the first attempt. */
export const observe = (_job: Job): Effect.Effect<void, CommandError, Journal | Scope.Scope> => Effect.void

/** Lines that close a run, just ahead of the verdict. The journal is closed by then. */
export const epilogue = (_job: Job, _attempts: number): Effect.Effect<ReadonlyArray<string>> => Effect.succeed([])
