import { formatDuration, formatMegabytes, formatPercent } from "../../errors/format.js"
import { goodputShare, phaseNames, shortfallName } from "../../layers/journal/goodput.js"
import { phases } from "../../layers/journal/timeline.js"
import { foldRows } from "../../layers/watchdog/rules/progressRows.js"
import { describeStraggler } from "../../layers/watchdog/rules/stragglers/stragglers.js"
import { hostOf } from "../../services/Attempt.js"
import type { ProgressRow } from "../../services/Journal.js"
import { aligned, fit, widthOf, wrap } from "./columns.js"
import type { Run } from "./run.js"
import { rankRows } from "./statusJson.js"
import { type Paint, safeLine } from "./terminal.js"
import { clockTime, headlineOf, lengthOf, outcomeOf, tally } from "./words.js"

type Lines = ReadonlyArray<string>

const width = 80
const limits = { attempts: 5, rankRows: 9, messageLines: 3, causes: 4 }
const colours = { good: "green", uneasy: "yellow", bad: "red" } as const

/** Wrapped text under a label or an indent of the same width. */
const hanging = (label: string, text: string, lines = limits.messageLines): Lines =>
  wrap(safeLine(text, 2000), width - label.length, lines).map(
    (line, n) => (n === 0 ? label : " ".repeat(label.length)) + line
  )

/** Each row on one line, with the first row dimmed. No cell is wider than `widest`. */
const table = (rows: ReadonlyArray<Lines>, widest: number, paint: Paint): Lines =>
  aligned(rows.map((row) => row.map((cell) => fit(safeLine(cell, 200), widest)))).map((line, n) =>
    n === 0 ? paint("dim", fit(line, width)) : fit(line, width)
  )

const attempts = (run: Run, paint: Paint): Lines => {
  const all = run.result.attempts
  if (all.length === 0) return ["No attempt has started."]
  const shown = all.slice(-limits.attempts)
  const rows = shown.map((each) => [
    `${each.attempt}`,
    clockTime(each.startedAt),
    lengthOf(each, run),
    `${each.worldSize}${each.warm ? " warm" : ""}`,
    ...(run.stepsLost.size > 0 ? [`${run.stepsLost.get(each.attempt) ?? "-"}`] : []),
    each.failure?._tag ?? outcomeOf(each, run)
  ])
  const columns = ["ATTEMPT", "STARTED", "RAN", "RANKS", ...(run.stepsLost.size > 0 ? ["STEPS LOST"] : []), "OUTCOME"]
  const [header = "", ...lines] = table([columns, ...rows], 40, paint)
  const earlier = all.slice(0, -limits.attempts)
  const causes = tally(earlier).slice(0, limits.causes)
  return [
    header,
    ...(earlier.length === 0 ? [] : [`${earlier.length} earlier${causes.length > 0 ? ", of which failed:" : ""}`]),
    ...causes.flatMap((cause) => hanging("  ", cause, 1)),
    ...shown.flatMap(({ failure }, n) => [lines[n] ?? "", ...(failure ? hanging("  ", failure.message) : [])])
  ]
}

const ranks = (run: Run, paint: Paint): Lines => {
  const nodes = run.started?.nodes ?? []
  const last = run.result.attempts.at(-1)
  const live = run.supervisor === "alive" && last?.outcome === null
  const blamed = new Set(last?.failure?.ranks)
  const rows = rankRows(run).map((row): ProgressRow => {
    if (live || last?.outcome === null) return row
    // Once the attempt is over, what matters is who ended it.
    return { ...row, state: blamed.has(row.first) ? "exited" : last?.outcome === "succeeded" ? "finished" : "running" }
  })
  if (rows.length === 0) return []
  const over = { exited: "blamed", finished: "finished", running: "stopped", waiting: "stopped", section: "stopped" }
  const sizes = run.memory?.megabytes
  const memory = ({ first, last }: ProgressRow) => {
    const most = sizes?.slice(first, last + 1).reduce<number>((a, b) => Math.max(a, b ?? 0), 0)
    return most ? formatMegabytes(most) : "-"
  }
  const cells = (row: ProgressRow) => {
    const hosts = new Set(
      nodes.filter((n) => n.firstRank <= row.last && n.firstRank + n.size > row.first).map((n) => n.host)
    )
    const bound = row.mixed ? "+" : ""
    return [
      row.first === row.last ? `${row.first}` : `${row.first}-${row.last}`,
      hosts.size > 1 ? `${hosts.size} hosts` : hostOf({ nodes }, row.first),
      row.step === undefined ? "-" : `${row.step}${bound}`,
      row.collective === undefined ? "-" : `${row.operation ?? ""} #${row.collective}${bound}`,
      row.age === undefined ? "-" : formatDuration(row.age),
      ...(sizes === undefined ? [] : [memory(row)]),
      live ? row.state : last?.outcome === null ? "unknown" : over[row.state]
    ]
  }
  const header = ["RANK", "HOST", "STEP", "LAST COLLECTIVE", "AGE", ...(sizes === undefined ? [] : ["MEMORY"]), "STATE"]
  const shown = rows.length <= limits.rankRows ? rows : foldRows(rows, limits.rankRows)
  return table([header, ...shown.map(cells)], 20, paint)
}

const goodput = ({ goodput }: Run, paint: Paint): Lines => {
  const { parts, redoingKnown, wall } = goodput
  if (wall === 0) return []
  const rows = phases.flatMap((phase) => {
    if (phase === "redoing" && !redoingKnown)
      return [`  ${phaseNames[phase].padEnd(20)}unknown: the workers report no steps`]
    if (parts[phase] === 0) return []
    const share = parts[phase] / wall
    const figures = `${formatDuration(parts[phase]).padStart(7)} ${formatPercent(share).padStart(6)}`
    const bar = paint(phase === "training" ? "green" : "dim", "█".repeat(Math.round(share * 40)))
    return [`  ${phaseNames[phase].padEnd(20)}${figures}${share >= 1 / 80 ? `  ${bar}` : ""}`]
  })
  const fewer =
    goodput.shortfall >= 1 ? [`  ${formatDuration(goodput.shortfall)} of the training is lost to ${shortfallName}`] : []
  return [`Goodput: ${paint("bold", goodputShare(goodput))} (wall time ${formatDuration(wall)})`, ...rows, ...fewer]
}

/** The latest values, the loss first. */
const metrics = (run: Run): Lines => {
  const figures = [...run.metrics]
    .sort(([a], [b]) => Number(b === "loss") - Number(a === "loss"))
    .map(([name, { value }]) => `${name} ${Number.isInteger(value) ? value : Number(value.toPrecision(4))}`)
  return figures.length === 0 ? [] : hanging("Metrics: ", figures.join(", "), 2)
}

const remarks = (run: Run): Lines => {
  const ago = (at: number) => `${formatDuration(Math.max(0, run.now - at))} ago`
  const { checkpoint, result, started } = run
  const outside = result.failure && result.failure.message !== result.attempts.at(-1)?.failure?.message
  return [
    ...(outside ? hanging("Cause: ", result.failure.message) : []),
    ...(result.hung ? hanging("Hung: ", result.hung) : []),
    ...(result.diverged ? hanging("Diverged: ", result.diverged) : []),
    ...(result.attempts.at(-1)?.notes ?? []).flatMap((note) => hanging("Note: ", note)),
    ...metrics(run),
    checkpoint
      ? `Checkpoint: step ${checkpoint.step}, ${checkpoint._tag === "CheckpointResumed" ? "resumed " : ""}${ago(checkpoint.at)}`
      : "Checkpoint: none recorded",
    ...(run.damage === undefined ? [] : hanging("Warning: ", run.damage)),
    ...(run.stragglers?.stragglers ?? []).flatMap((one) =>
      hanging("Warning: ", describeStraggler(one, hostOf({ nodes: started?.nodes ?? [] }, one.rank)))
    ),
    ...[...run.warnings.values()]
      .filter(({ message, topic }) => topic !== "straggler" && message !== result.hung)
      .flatMap(({ at, message }) => hanging("Warning: ", `(${ago(at)}) ${message}`))
  ]
}

/** The run on one screen, 80 columns wide. */
export const statusText = (run: Run, folder: string, paint: Paint): string => {
  const { detail, tone, word } = headlineOf(run)
  const headline = `${paint("bold", paint(colours[tone], word))}${detail && `: ${fit(detail, width - word.length - 2)}`}`
  const name = safeLine(folder)
  const place = paint(
    "dim",
    `Run: ${widthOf(name) > width - 5 ? fit(`…${name.slice(-(width - 6))}`, width - 5) : name}`
  )
  return [[headline, place], attempts(run, paint), ranks(run, paint), remarks(run), goodput(run, paint)]
    .filter((block) => block.length > 0)
    .map((block) => `${block.join("\n")}\n`)
    .join("\n")
}
