import type * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import { formatDuration, ranksThat } from "../../../errors/format.js"
import { living, rankNumbers } from "../engine/ranks.js"
import { perAttempt } from "../engine/rule.js"

/** The endings for which no rank is to blame: every rank finished, a stop was asked for, or a fault lies outside. */
export const ending = perAttempt((watch) => {
  let running = watch.ranks.filter(({ exit }) => exit?.code !== 0).length
  let saving = false

  const stop = Effect.suspend(() => {
    const reason = watch.stopping()
    return watch.end(reason ?? { _tag: "Succeeded", results: watch.ranks.map((rank) => rank.result) })
  })

  const expire = (grace: Duration.Duration) => {
    const ranks = rankNumbers(living(watch.ranks))
    const message = `${ranksThat(ranks, "was", "were")} still running ${formatDuration(grace)} after the request to stop: see --shutdown-timeout (shutdownTimeout)`
    return Effect.zipRight(watch.warn("stop", message, { ranks }), stop)
  }

  if (running === 0 && watch.oneForOne) watch.alarm("ending", watch.now(), stop)

  return {
    on: {
      Exited: ({ code }) => (code === 0 && --running === 0 ? stop : Effect.void),
      Faulted: ({ error }) => watch.fail(error),
      StopRequested: ({ reason }) => {
        if (!watch.savesOnStop(reason)) return stop
        if (!saving)
          watch.deadline({ key: "grace", since: watch.now(), limit: () => watch.settings.shutdownTimeout, expire })
        saving = true
        return Effect.void
      }
    }
  }
})
