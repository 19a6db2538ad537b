import { formatDuration, formatRanges } from "../../../errors/format.js"
import { type Paint, safeLine } from "../../views/terminal.js"
import { displayPath } from "../../views/verdict.js"
import type { JobReport } from "./campaign.js"
import { faultKinds, type Problem } from "./faults.js"
import type { Trial } from "./trial.js"

export interface Findings {
  readonly trials: ReadonlyArray<Trial>
  readonly jobs: ReadonlyArray<JobReport>
}

const spread = (values: ReadonlyArray<number>) => {
  const sorted = values.toSorted((a, b) => a - b)
  const at = (share: number) => sorted[Math.ceil(share * sorted.length) - 1] ?? null
  return { median: at(0.5), p95: at(0.95), max: at(1) }
}

export const summarize = ({ jobs, trials }: Findings) => {
  const problems = [...trials, ...jobs].flatMap(({ problems }) => problems)
  const count = (kind: Problem["kind"]) => problems.filter((problem) => problem.kind === kind).length
  return {
    ok: problems.length === 0,
    faults: trials.length,
    recovered: trials.filter(({ recoveredMillis }) => recoveredMillis !== null).length,
    wrongBlames: count("blame"),
    stalls: count("stall"),
    leaks: count("leak"),
    otherFailures: count("failure"),
    outputsCompared: jobs.filter(({ sameOutput }) => sameOutput !== null).length,
    outputsDiffering: count("output"),
    kinds: faultKinds.flatMap((kind) => {
      const own = trials.filter((trial) => trial.kind === kind)
      const recoveredMillis = spread(own.flatMap((trial) => trial.recoveredMillis ?? []))
      return own.length === 0 ? [] : { kind, faults: own.length, recoveredMillis }
    })
  }
}

const time = (millis: number | null) => (millis === null ? "-" : formatDuration(millis))

/** Formats a row in columns of these widths. A negative width aligns its column left. */
const columns = (widths: ReadonlyArray<number>) => (cells: ReadonlyArray<string | number>) =>
  cells
    .map((cell, index) => `${cell}`.padStart(widths[index] ?? 0).padEnd(-(widths[index] ?? 0)))
    .join("  ")
    .trimEnd()

const faultRow = columns([4, -10, 7, 4, 6, 8, 9])
const kindRow = columns([-10, 6, 8, 8, 8])

export const heading = faultRow(["#", "fault", "attempt", "rank", "blamed", "detected", "recovered", "result"])

const explain = (problems: ReadonlyArray<Problem>) =>
  problems.map(({ kind, message }) => `      ${kind}: ${safeLine(message, 400)}`)

export const trialLines = (trial: Trial, index: number, paint: Paint): Array<string> => [
  faultRow([
    index + 1,
    trial.kind,
    trial.attempt,
    trial.rank ?? "-",
    formatRanges(trial.blamed) || "-",
    time(trial.detectedMillis),
    time(trial.recoveredMillis),
    trial.problems.length === 0 ? paint("green", "ok") : paint("red", "FAILED")
  ]),
  ...explain(trial.problems)
]

export const jobLines = ({ faults, problems, runDir, sameOutput }: JobReport): Array<string> => [
  `      ${safeLine(displayPath(runDir))}: ${faults} ${faults === 1 ? "fault" : "faults"}${sameOutput ? ", same output" : ""}`,
  ...explain(problems)
]

export const summaryLines = (summary: ReturnType<typeof summarize>, paint: Paint): Array<string> => {
  const { faults, leaks, ok, otherFailures, outputsCompared, outputsDiffering, recovered, stalls, wrongBlames } =
    summary
  const kinds = summary.kinds.map(({ faults, kind, recoveredMillis: { max, median, p95 } }) =>
    kindRow([kind, faults, time(median), time(p95), time(max)])
  )
  const outputs = `Outputs equal to the undisturbed job's: ${outputsCompared - outputsDiffering} of ${outputsCompared}.`
  return [
    ...(kinds.length === 0 ? [] : ["", kindRow(["recovery", "faults", "median", "95%", "longest"]), ...kinds]),
    "",
    `${ok ? paint("green", "Passed") : paint("red", "FAILED")}: recovered from ${recovered} of ${faults} faults.`,
    `Wrong blames: ${wrongBlames}. Stalls: ${stalls}. Leaks: ${leaks}. Other failures: ${otherFailures}.`,
    ...(outputsCompared === 0 ? [] : [outputs])
  ]
}
