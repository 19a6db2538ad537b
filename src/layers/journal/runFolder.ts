import type { UnknownException } from "effect/Cause"
import * as Effect from "effect/Effect"
import * as Predicate from "effect/Predicate"
import { RunFolderError } from "../../errors/runFolder.js"
import { describeCause, isPassing, readRetries } from "../platform/files.js"

/*
 * A run folder is opened, and read by the commands, synchronously: `TestClock` can drive that. A job that is running
 * reaches it only through its `FolderQueue`.
 */

/** The version of `result.json`, of each journal line and of the agents' claims. */
export const formatVersion = 1

export const refusal = (path: string, reason: string): RunFolderError => new RunFolderError({ ranks: [], path, reason })

/** Tries a read again after a passing error, and turns any other into an error about `path`. */
export const insisting = <A>(
  path: string,
  read: Effect.Effect<A, UnknownException>
): Effect.Effect<A, RunFolderError> =>
  Effect.retry(read, { schedule: readRetries, while: ({ error }) => isPassing(error) }).pipe(
    Effect.mapError(({ error }) =>
      error instanceof RunFolderError ? error : refusal(path, `cannot be read: ${describeCause(error)}`)
    )
  )

export const reading = <A>(path: string, read: () => A): Effect.Effect<A, RunFolderError> =>
  insisting(path, Effect.try(read))

/** The refusal for stored data that a later release wrote, if one did. */
export const ifNewer = (path: string, json: unknown): RunFolderError | undefined =>
  Predicate.hasProperty(json, "version") && typeof json.version === "number" && json.version > formatVersion
    ? refusal(
        path,
        `has version ${json.version}, and this Regroup reads version ${formatVersion}. Upgrade Regroup, or use another folder.`
      )
    : undefined
