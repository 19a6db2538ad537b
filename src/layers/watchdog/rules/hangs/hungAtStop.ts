import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import { formatDuration } from "../../../../errors/format.js"
import type { RankState } from "../../engine/ranks.js"
import { perAttempt } from "../../engine/rule.js"

/** A job stands still once it has moved so often, and has then rested `--hang-warn` and so many times its longest pause. */
const standstill = { moves: 10, pauses: 10 }

/** A job that hung until its time limit must not pass for one that was pre-empted in good health. */
export const hungAtStop = perAttempt((watch) => {
  const warnings = new Map<string, { readonly message: string; readonly hasEnded: () => boolean }>()
  const pace = { reports: 0, movedAt: 0, longestPause: 0 }
  /** Only one rank's reports are counted, since all may report the same step. */
  let reporter: RankState | undefined

  const moved = ({ movedAt }: RankState) => {
    if (pace.movedAt > 0) pace.longestPause = Math.max(pace.longestPause, movedAt - pace.movedAt)
    pace.movedAt = Math.max(pace.movedAt, movedAt)
  }

  /** Where all ranks are stuck outside a collective, as a single one can only be, none is late and none was warned of. */
  const describeStandstill = () => {
    const { ranks, settings } = watch
    const moves = ranks.reduce((most, { position }) => Math.max(most, position?.operations ?? 0), pace.reports)
    const rest = watch.now() - ranks.reduce((latest, { movedAt }) => Math.max(latest, movedAt), 0)
    const least = Math.max(Duration.toMillis(settings.hangWarn), standstill.pauses * pace.longestPause)
    if (moves < standstill.moves || rest < least || ranks.some(({ idle, sections }) => idle || sections > 0)) return
    return `no rank has reported or entered a collective for ${formatDuration(rest)}`
  }

  return {
    said: {
      Report: (_, from) =>
        Effect.sync(() => {
          reporter ??= from
          if (from === reporter) pace.reports++
          moved(from)
        }),
      Position: (_, from) => Effect.sync(() => moved(from))
    },
    warned: (topic, message, ranks) => {
      if (topic !== "hang" && topic !== "silence") return
      const at = watch.now()
      const late = ranks.length === 0 ? watch.ranks : ranks.flatMap((rank) => watch.ranks[rank] ?? [])
      const hasEnded = () => late.every((rank) => (topic === "hang" ? rank.movedAt : rank.heardAt) > at)
      warnings.set(topic, { message, hasEnded })
    },
    conclude: (outcome) =>
      Effect.sync(() => {
        if (outcome._tag !== "Interrupted") return outcome
        const hang = [...warnings.values()].find(({ hasEnded }) => !hasEnded())?.message ?? describeStandstill()
        return hang === undefined ? outcome : { ...outcome, hang }
      })
  }
})
