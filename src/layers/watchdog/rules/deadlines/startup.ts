import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import { ranksThat } from "../../../../errors/format.js"
import { WorkerGroupStartupTimeoutError } from "../../../../errors/worker.js"
import { living, type RankState, rankNumbers } from "../../engine/ranks.js"
import { perAttempt } from "../../engine/rule.js"

/** Ranks that are expected to say `Ready` must do so in time. */
export const startup = perAttempt((watch) => {
  const unready = () => living(watch.ranks).filter((rank) => rank.started?.mustBeReady && !rank.ready)
  /** Ranks that start together have one deadline. One that starts alone has its own. */
  const since = ({ startedAt }: RankState) => (watch.oneForOne ? startedAt : 0)

  const expire = (timeout: Duration.Duration) => {
    const late = unready().filter((rank) => watch.now() >= since(rank) + Duration.toMillis(timeout))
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

  const keep = (key: string, from: number) =>
    watch.deadline({ key: `startup ${key}`, since: from, limit: () => watch.settings.startupTimeout, expire })

  if (!watch.oneForOne) {
    keep("of all", 0)
    return {}
  }
  for (const rank of unready()) keep(`of ${rank.rank}`, since(rank))
  return { on: { Started: ({ rank }) => Effect.sync(() => keep(`of ${rank}`, watch.now())) } }
})
