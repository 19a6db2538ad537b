import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import { worldGroup } from "../../../services/protocol/collective.js"
import { heartbeatOf } from "../engine/intervals.js"
import { living, rankNumbers } from "../engine/ranks.js"
import type { JobRule, Rule } from "../engine/rule.js"

/** Answers each `Hello` with a `Welcome`. */
export const handshake: JobRule = Effect.succeed(
  Effect.fnUntraced(function* (watch) {
    /** Each rank's last round of the world group. A later process of the rank counts on from there. */
    const joined = new Map<number, number>()

    if (watch.oneForOne?.before) {
      const running = rankNumbers(living(watch.ranks))
      yield* watch.send(running, { _tag: "WorldResized", worldSize: watch.ranks.length })
    }

    return {
      said: {
        Hello: ({ pid }, { rank }) => {
          const { settings } = watch
          // A fiber lives as long as its supervisor does, so it is asked for heartbeats only to meet a deadline.
          const every = pid === undefined ? Duration.toMillis(settings.healthCheckTimeout) / 4 : heartbeatOf(settings)
          const heartbeat = Number.isFinite(every) ? Duration.millis(Math.max(10, every)) : null
          return watch.send([rank], {
            _tag: "Welcome",
            worldSize: watch.ranks.length,
            heartbeat,
            rounds: joined.get(rank)
          })
        },
        Join: ({ group, round }, { rank }) => Effect.sync(() => void (group === worldGroup && joined.set(rank, round)))
      }
    } satisfies Rule
  })
)
