import { formatDuration, formatPercent } from "../../errors/format.js"
import { type Phase, phases, type Timeline } from "./timeline.js"

/** Where a run's time went, in milliseconds. The parts add up to `wall`. */
export interface Goodput {
  readonly wall: number
  readonly parts: Readonly<Record<Phase, number>>
  /** False after a restart of workers that report no steps. Redone steps are then counted as training. */
  readonly redoingKnown: boolean
}

export const phaseNames: Readonly<Record<Phase, string>> = {
  training: "training",
  redoing: "redoing lost steps",
  starting: "starting",
  detecting: "detecting",
  tearingDown: "tearing down",
  waiting: "waiting",
  unknown: "unknown"
}

export const goodputOf = (timeline: Timeline, end: number = timeline.lastAt): Goodput => {
  const parts = { training: 0, redoing: 0, starting: 0, detecting: 0, tearingDown: 0, waiting: 0, unknown: 0 }
  for (const { from, phase, to } of timeline.stretches(end)) parts[phase] += to - from
  const wall = Math.max(0, end - (timeline.startedAt ?? end))
  return { wall, parts, redoingKnown: timeline.knowsSteps || timeline.attemptCount < 2 }
}

/** `85%`, `at most 85%`, or `unknown` for workers that never said what they were doing. */
export const goodputShare = ({ parts, redoingKnown, wall }: Goodput): string => {
  if (wall === 0 || (parts.training === 0 && parts.unknown > 0)) return "unknown"
  return `${redoingKnown ? "" : "at most "}${formatPercent(parts.training / wall)}`
}

/** One line: `goodput 85% of 10 min; the rest: starting 40 s, redoing lost steps 30 s`. */
export const describeGoodput = (goodput: Goodput): string => {
  const { parts, redoingKnown, wall } = goodput
  const rest = phases
    .filter((phase) => phase !== "training" && parts[phase] >= Math.max(1, wall / 1000))
    .sort((a, b) => parts[b] - parts[a])
    .map((phase) => `${phaseNames[phase]} ${formatDuration(parts[phase])}`)
    .concat(redoingKnown || parts.training === 0 ? [] : ["lost steps unknown"])
  const share = goodputShare(goodput)
  const head = `goodput ${share} ${share === "unknown" ? "over" : "of"} ${formatDuration(wall)}`
  return rest.length === 0 ? head : `${head} (${rest.join(", ")})`
}
