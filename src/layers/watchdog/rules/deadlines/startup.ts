import type * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import { ranksThat } from "../../../../errors/format.js"
import { WorkerGroupStartupTimeoutError } from "../../../../errors/worker.js"
import { living, rankNumbers } from "../../engine/ranks.js"
import { perAttempt } from "../../engine/rule.js"

/** Ranks that are expected to say `Ready` must do so in time. */
export const startup = perAttempt((watch) => {
  const expire = (timeout: Duration.Duration) => {
    const late = living(watch.ranks).filter((rank) => rank.started?.mustBeReady && !rank.ready)
    if (late.length === 0) return Effect.void
    const ranks = rankNumbers(late)
    const likelyCauses = late.some((rank) => rank.client === undefined && rank.started?.pid !== undefined)
      ? ["the worker's module never calls runWorker", "its imports are slow or stuck"]
      : ["the worker's set-up is slow or stuck", "it never says that it is ready"]
    const error = new WorkerGroupStartupTimeoutError({
      ranks,
      phase: "startup",
      numWorkers: watch.ranks.length,
      missing: `${ranksThat(ranks, "is", "are")} not ready`,
      likelyCauses,
      timeout
    })
    return watch.fail(error, { withStacks: () => error })
  }

  watch.deadline({ key: "startup", since: 0, limit: () => watch.settings.startupTimeout, expire })
  return {}
})
