import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import { CheckpointWriteError } from "../../../../errors/checkpoint.js"
import { formatDuration, formatLimit } from "../../../../errors/format.js"
import { aroundEach, type Storage } from "../../../checkpoint-store/storage.js"
import type { Watch } from "../../engine/rule.js"

/** A large commit takes long on a healthy disk too, so its limit grows as if the disk were this slow. */
const slowBytesPerMilli = 10_000

export interface Stalls {
  readonly storage: Storage
  /** For an operation that does not go through `storage`. */
  readonly watching: <A, E>(operation: Effect.Effect<A, E>, path: string) => Effect.Effect<A, E>
  /** While a commit runs, a stall of the storage has `collectiveTimeout` as its limit. Otherwise it is only warned of. */
  readonly committing: (step: number) => <A, E>(commit: Effect.Effect<A, E>) => Effect.Effect<A, E>
}

/** Names the path on which the checkpoints' file system has stopped answering. */
export const watchStalls = (watch: Watch, base: Storage): Stalls => {
  const key = "checkpoint storage"
  const running = new Set<{ readonly path: string }>()
  const commits = new Set<{ readonly step: number; bytes: number }>()
  let movedAt = 0

  const timeout = () => watch.limitFor(watch.settings.collectiveTimeout, () => ({ since: movedAt, late: () => [] }))
  const stall = () => {
    const [oldest] = running
    return `the file system has not answered for ${formatDuration(watch.elapsed(movedAt))}, at ${oldest?.path}`
  }
  const begin = (path: string) => {
    const operation = { path }
    if (running.add(operation).size > 1) return operation
    movedAt = watch.now()
    watch.deadline({
      key,
      since: movedAt,
      movedAt: () => movedAt,
      unexcused: true,
      limit: () => {
        const bytes = [...commits].reduce((sum, commit) => sum + commit.bytes, 0)
        const extra = Math.round(bytes / slowBytesPerMilli)
        return commits.size === 0 ? Duration.infinity : Duration.sum(timeout(), extra)
      },
      warn: () => watch.warn("checkpoint-stall", `checkpoints are held up: ${stall()}`),
      expire: () => {
        const [commit] = commits
        const reason = `${stall()}. ${formatLimit("--collective-timeout (collectiveTimeout)", timeout()).replace(/\.$/, "")}`
        return watch.fail(new CheckpointWriteError({ ranks: [], step: commit?.step ?? 0, reason }))
      }
    })
    return operation
  }
  const end = (operation: { readonly path: string }) => {
    movedAt = watch.now()
    if (running.delete(operation) && running.size === 0) watch.cancel(key)
  }

  const watching: Stalls["watching"] = (operation, path) =>
    Effect.acquireUseRelease(
      Effect.sync(() => begin(path)),
      () => operation,
      (begun) => Effect.sync(() => end(begun))
    )
  const storage = aroundEach(base, watching)
  const walk: Storage["walk"] = (folder) =>
    Effect.tap(storage.walk(folder), (items) => {
      const bytes = items.reduce((sum, { size }) => sum + size, 0)
      for (const commit of commits) commit.bytes = Math.max(commit.bytes, bytes)
    })
  return {
    storage: { ...storage, walk },
    watching,
    committing: (step) => (effect) =>
      Effect.suspend(() => {
        const commit = { step, bytes: 0 }
        commits.add(commit)
        return Effect.ensuring(
          effect,
          Effect.sync(() => commits.delete(commit))
        )
      })
  }
}
