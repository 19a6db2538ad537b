import { formatDuration, formatPercent } from "../../errors/format.js"
import { type Phase, phases, type Timeline } from "./timeline.js"

/** Where a run's time went, in milliseconds. The parts add up to `wall`. */
export interface Goodput {
  readonly wall: number
  readonly parts: Readonly<Record<Phase, number>>
  /** False after a restart of workers that report no steps. Redone steps are then counted as training. */
  readonly redoingKnown: boolean
  /** The part of `parts.training` that is lost to having had fewer ranks than `ranks`, the most that the run has had. */
  readonly shortfall: number
  readonly ranks: number
}

export const phaseNames: Readonly<Record<Phase, string>> = {
  training: "training",
  redoing: "redoing lost steps",
  diverged: "diverged",
  starting: "starting",
  detecting: "detecting",
  tearingDown: "tearing down",
  waiting: "waiting",
  unknown: "unknown"
}

export const shortfallName = "fewer ranks"

export const goodputOf = (timeline: Timeline, end: number = timeline.lastAt): Goodput => {
  const parts = {
    training: 0,
    redoing: 0,
    diverged: 0,
    starting: 0,
    detecting: 0,
    tearingDown: 0,
    waiting: 0,
    unknown: 0
  }
  let shortfall = 0
  for (const { attempt, from, phase, to } of timeline.stretches(end)) {
    parts[phase] += to - from
    if (phase === "training") shortfall += (to - from) * (1 - timeline.strengthOf(attempt))
  }
  const wall = Math.max(0, end - (timeline.startedAt ?? end))
  return {
    wall,
    parts,
    shortfall,
    ranks: timeline.largestSize,
    redoingKnown: timeline.knowsSteps || timeline.attemptCount < 2
  }
}

/** From 0 to 1. It is not known for workers that never said what they were doing. */
export const goodputRatio = ({ parts, shortfall, wall }: Goodput): number | undefined =>
  wall === 0 || (parts.training === 0 && parts.unknown > 0) ? undefined : (parts.training - shortfall) / wall

/** `85%`, `at most 85%` or `unknown`. */
export const goodputShare = (goodput: Goodput): string => {
  const ratio = goodputRatio(goodput)
  return ratio === undefined ? "unknown" : `${goodput.redoingKnown ? "" : "at most "}${formatPercent(ratio)}`
}

/** The time that is known not to have gone into training, for all the ranks together. */
export const rankHoursLost = ({ parts, ranks, shortfall, wall }: Goodput): number =>
  (ranks * (wall - parts.training - parts.unknown + shortfall)) / 3_600_000

/** One line: `goodput 85% of 10 min; the rest: starting 40 s, redoing lost steps 30 s`. */
export const describeGoodput = (goodput: Goodput): string => {
  const { parts, redoingKnown, shortfall, wall } = goodput
  const rest = phases
    .filter((phase) => phase !== "training" && parts[phase] >= Math.max(1, wall / 1000))
    .sort((a, b) => parts[b] - parts[a])
    .map((phase) => `${phaseNames[phase]} ${formatDuration(parts[phase])}`)
    .concat(shortfall >= 1 ? [`${shortfallName} ${formatDuration(shortfall)}`] : [])
    .concat(redoingKnown || parts.training === 0 ? [] : ["lost steps unknown"])
  const share = goodputShare(goodput)
  const head = `goodput ${share} ${share === "unknown" ? "over" : "of"} ${formatDuration(wall)}`
  return rest.length === 0 ? head : `${head} (${rest.join(", ")})`
}
