import { formatDuration, formatRanks } from "../../errors/format.js"
import { phaseNames } from "../../layers/journal/goodput.js"
import type { AttemptResult } from "../../layers/journal/result.js"
import type { Run } from "./run.js"

/* The wording that `status` and `report` share. */

export type Tone = "good" | "uneasy" | "bad"

/** The run's state in a word, with a detail and a tone that chooses its colour. */
export const headlineOf = ({
  activity,
  lastEventAt,
  now,
  result,
  supervisor
}: Run): { word: string; detail: string; tone: Tone } => {
  const ago = lastEventAt === 0 ? "" : `${formatDuration(Math.max(0, now - lastEventAt))} ago`
  if (supervisor === "dead") {
    return { word: "dead", detail: `the supervisor died without a verdict${ago && `; last event ${ago}`}`, tone: "bad" }
  }
  if (activity === "stalled")
    return { word: "stalled", detail: "nothing has moved since the last warning", tone: "bad" }
  const { diverged, hung } = result.attempts.at(-1) ?? {}
  const state = supervisor === "alive" ? "running" : `${result.status}, exit status ${result.exitCode}`
  if (hung && supervisor !== "alive") return { word: "hung", detail: state, tone: "bad" }
  if (diverged && result.status !== "failed") return { word: "diverged", detail: state, tone: "bad" }
  const past = result.attempts.some(({ diverged, failure }) => diverged || failure?.category === "numerical")
    ? "after a divergence"
    : result.attempts.some(({ failure, hung }) => hung || failure?.category === "hang") && "after a hang"
  const isWell = supervisor === "alive" || result.status === "succeeded"
  const doing = activity === undefined || activity === "unknown" ? "" : phaseNames[activity]
  return {
    word: supervisor === "alive" ? "running" : result.status,
    detail: [supervisor === "alive" ? doing : `exit status ${result.exitCode}`, isWell && past]
      .filter(Boolean)
      .join(", "),
    tone: isWell && !past ? "good" : result.status === "failed" ? "bad" : "uneasy"
  }
}

/** Local time, without the year. */
export const clockTime = (iso: string): string => {
  const date = new Date(iso)
  return `${date.toDateString().slice(4, 10)} ${date.toTimeString().slice(0, 8)}`
}

/** How an attempt ended, or that it has not. */
export const outcomeOf = (each: AttemptResult, { result, supervisor }: Run): string => {
  const { attempt, diverged, failure, hung, outcome } = each
  if (failure === null && (hung || diverged)) return hung ? "hung" : "diverged"
  const open = supervisor === "alive" && attempt === result.attempts.at(-1)?.attempt
  return outcome ?? (failure ? "failed" : open ? "running" : supervisor === "exited" ? result.status : "lost")
}

/** How long an attempt ran, or has run. */
export const lengthOf = ({ endedAt, startedAt }: AttemptResult, run: Run): string => {
  const end = endedAt !== null ? Date.parse(endedAt) : run.supervisor === "alive" ? run.now : run.lastEventAt
  return formatDuration(Math.max(0, end - Date.parse(startedAt)))
}

/** The causes of a run's failures, the most frequent first: `3 × WorkerExitedError (rank 1)`. */
export const tally = (attempts: ReadonlyArray<AttemptResult>): ReadonlyArray<string> => {
  const causes = new Map<string, { count: number; ranks: Set<number> }>()
  for (const { failure } of attempts) {
    if (failure === null) continue
    const cause = causes.get(failure._tag) ?? { count: 0, ranks: new Set() }
    causes.set(failure._tag, cause)
    cause.count++
    for (const rank of failure.ranks) cause.ranks.add(rank)
  }
  return [...causes]
    .sort(([, a], [, b]) => b.count - a.count)
    .map(([tag, { count, ranks }]) => `${count} × ${tag} (${formatRanks([...ranks])})`)
}
