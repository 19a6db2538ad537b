import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import { worldGroup } from "../../../services/protocol/collective.js"
import { heartbeatOf } from "../engine/intervals.js"
import { living, type RankState, rankNumbers } from "../engine/ranks.js"
import type { JobRule, Rule, Watch } from "../engine/rule.js"

/** Answers each `Hello` with a `Welcome`. */
export const handshake: JobRule = Effect.sync(() => {
  /** Each rank's last round of the world group. A later process of the rank counts on from there. */
  const joined = new WeakMap<RankState, number>()

  return Effect.fnUntraced(function* (watch: Watch) {
    if (watch.oneForOne?.before) {
      const running = rankNumbers(living(watch.ranks))
      yield* watch.send(running, { _tag: "WorldResized", worldSize: watch.ranks.length })
    }

    return {
      said: {
        Hello: ({ pid }, from) => {
          const { settings } = watch
          // A fiber lives as long as its supervisor does, so it is asked for heartbeats only to meet a deadline.
          const every = pid === undefined ? Duration.toMillis(settings.healthCheckTimeout) / 4 : heartbeatOf(settings)
          const heartbeat = Number.isFinite(every) ? Duration.millis(Math.max(10, every)) : null
          return watch.send([from.rank], {
            _tag: "Welcome",
            worldSize: watch.ranks.length,
            heartbeat,
            rounds: joined.get(from)
          })
        },
        Join: ({ group, round }, from) => Effect.sync(() => void (group === worldGroup && joined.set(from, round)))
      }
    } satisfies Rule
  })
})
