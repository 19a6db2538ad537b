import { createHash } from "node:crypto"
import { formatDuration, formatPercent, formatRanks } from "../../../errors/format.js"
import type { JobError } from "../../../errors/job.js"
import { blamedFirst } from "../../../errors/stacks.js"
import { goodputShare, phaseNames, rankHoursLost, shortfallName } from "../../../layers/journal/goodput.js"
import type { AttemptResult } from "../../../layers/journal/result.js"
import { phases } from "../../../layers/journal/timeline.js"
import type { SharedStack } from "../../../services/Attempt.js"
import type { Run } from "../run.js"
import { clip } from "../terminal.js"
import { headlineOf, lengthOf, outcomeOf } from "../words.js"
import type { PageData } from "./data.js"
import { type Details, limits } from "./details.js"
import { html, jsonMarkup, Markup } from "./markup.js"
import { kindOf, troubles } from "./troubles.js"

/** The page's script, with its chart library, and its styles. */
export interface Assets {
  readonly script: string
  readonly style: string
}

const maxBlock = 16_000
const maxStacks = 12
const maxLine = 2000
/** The last failure of each kind starts with its details open. With more kinds than this, only the very last does. */
const maxOpen = 5

/** A time in UTC, which the page's script rewrites in the reader's time zone. */
const time = (at: number | string) =>
  html`<time datetime="${new Date(at).toISOString()}">${new Date(at).toISOString()}</time>`

const block = (title: string, text: string | undefined) => {
  if (!text?.trim()) return undefined
  const kept =
    text.length <= maxBlock
      ? text
      : `${text.slice(0, maxBlock / 2)}\n[… see the run folder …]\n${text.slice(-maxBlock / 2)}`
  return html`<h4>${clip(title, 200)}</h4><pre>${kept.trimEnd()}</pre>`
}

const stacksOf = (stacks: ReadonlyArray<SharedStack>, blamed: ReadonlyArray<number>) => [
  blamedFirst(stacks, blamed)
    .slice(0, maxStacks)
    .map(({ ranks, stack }) => block(`Stack of ${formatRanks(ranks)}`, stack)),
  stacks.length > maxStacks && html`<p>${stacks.length - maxStacks} more stacks are in the run folder.</p>`
]

const evidence = (error: JobError) =>
  error._tag === "UserExceptionWithTraceback"
    ? [block("Traceback", error.traceback)]
    : error._tag === "WorkerExitedError" && [block("Stack", error.lastStack), block("Last output", error.lastOutput)]

const figures = (run: Run, details: Details) => {
  const { attempts } = run.result
  const failures = attempts.filter(({ failure }) => failure !== null).length
  const nodes = run.started?.nodes.length ?? 0
  const [straggler] = run.stragglers?.stragglers ?? []
  const figure = (name: string, value: Markup | string | number, note: string) =>
    html`<div><dt>${name}</dt><dd>${value}</dd><dd class="note">${note}</dd></div>`
  const { parts, ranks: mostRanks, shortfall, wall } = run.goodput
  const ranks = attempts.at(-1)?.worldSize ?? 0
  const where = nodes === 0 ? "none started" : nodes === 1 ? "on one node" : `on ${nodes} nodes`
  const costliest = phases
    .filter((phase) => phase !== "training")
    .reduce((most, phase) => (parts[phase] > parts[most] ? phase : most))
  const isBound = !run.goodput.redoingKnown && parts.training > 0
  const bounded = (bound: string, value: string | number) =>
    html`${isBound && html`<span class="note">${bound}</span> `}${value}`
  const hours = (count: number) => (count >= 100 ? Math.round(count) : Number(count.toPrecision(2)))
  return html`<dl class="figures">${[
    figure(
      "Goodput",
      bounded("at most", goodputShare({ ...run.goodput, redoingKnown: true })),
      `wall time ${formatDuration(wall)}`
    ),
    figure("Attempts", attempts.length, `${failures === 0 ? "none" : failures} failed`),
    figure(
      "Time not training",
      formatDuration(wall - parts.training - parts.unknown),
      parts.unknown > 0 ? `and ${formatDuration(parts.unknown)} unknown` : `largest part: ${phaseNames[costliest]}`
    ),
    figure(
      "Rank-hours lost",
      bounded("at least", hours(rankHoursLost(run.goodput))),
      `of ${hours((mostRanks * wall) / 3_600_000)}${shortfall >= 1 ? `, with the time on ${shortfallName}` : ""}`
    ),
    figure("Ranks", ranks, ranks < mostRanks ? `${where}, down from ${mostRanks}` : where),
    figure(
      "Checkpoints",
      details.count.checkpoints,
      run.checkpoint ? `the latest at step ${run.checkpoint.step}` : "none recorded"
    ),
    straggler && figure("Straggler", `rank ${straggler.rank}`, `costs the others ${formatPercent(straggler.share)}`)
  ]}</dl>`
}

const goodput = ({ goodput: { parts, redoingKnown, shortfall, wall } }: Run) => {
  const spent = phases.filter((phase) => parts[phase] > 0)
  const listed = phases.filter((phase) => parts[phase] > 0 || (phase === "redoing" && !redoingKnown))
  return html`<section id="goodput"><h2>Where the time went</h2>
<div class="bar">${spent.map((phase) => html`<span class="${phase}" style="flex-grow:${parts[phase]}" title="${phaseNames[phase]}"></span>`)}</div>
<ul class="legend">${listed.map(
    (phase) =>
      html`<li><i class="${phase}"></i>${phaseNames[phase]} ${
        parts[phase] === 0
          ? html`<b>unknown</b> <span class="note">the workers report no steps</span>`
          : html`<b>${formatDuration(parts[phase])}</b> <span class="note">${formatPercent(parts[phase] / wall)}</span>`
      }</li>`
  )}</ul>${shortfall >= 1 && html`<p class="note">${formatDuration(shortfall)} of the training is lost to ${shortfallName}</p>`}</section>`
}

const attemptEntry = (each: AttemptResult, run: Run, details: Details, open: boolean) => {
  const { attempt, casualties, diverged, failure, hung, reporters = [], startedAt, warm, worldSize } = each
  const outcome = details.verdicts.get(attempt)?.verdict.outcome
  const failed = outcome?._tag === "Failed" ? outcome : undefined
  const why =
    outcome?._tag === "Resized" ? outcome.reason : outcome?._tag === "Interrupted" ? `stopped by ${outcome.signal}` : ""
  const what = failure?.message ?? [why, hung, diverged].filter(Boolean).join("; ")
  const lost = run.stepsLost.get(attempt)
  const loss = lost === undefined ? "" : `${lost} ${lost === 1 ? "step" : "steps"} lost · `
  const facts = html`started ${time(startedAt)}${warm && ", warm"}; ${worldSize} ${worldSize === 1 ? "rank" : "ranks"}`
  const reported = reporters.filter(({ rank }) => !failure?.ranks.includes(rank)).map(({ rank }) => rank)
  return html`<details id="attempt-${attempt}" ${open && html`open`}>
<summary><b>${attempt}</b><span class="tag ${hung || diverged ? "failed" : outcomeOf(each, run)}">${outcomeOf(each, run)}</span><span class="what">${clip(what, maxLine)}</span><span class="note">${loss}${lengthOf(each, run)}</span></summary>
<p class="note">${failure && html`<code>${failure._tag}</code>; `}${facts}${casualties.length > 0 && `; casualties: ${clip(formatRanks(casualties), 200)}`}${reported.length > 0 && `; errors also from ${clip(formatRanks(reported), 200)}`}</p>
${failed && [failed.notes.map((note) => html`<p>${clip(note, maxLine)}</p>`), evidence(failed.error), stacksOf(failed.stacks, failed.error.ranks)]}
${failure && !failed && html`<p class="note">Its evidence is in the run folder: this page keeps that of ${limits.verdicts} attempts.</p>`}
</details>`
}

const attempts = (run: Run, details: Details) => {
  const failed = run.result.attempts.filter(({ failure }) => failure !== null)
  const lastOfKinds = new Map(failed.map((each) => [each.failure && kindOf(each.failure), each]))
  const open = new Set(lastOfKinds.size > maxOpen ? failed.slice(-1) : lastOfKinds.values())
  const entries = run.result.attempts.map((each) => attemptEntry(each, run, details, open.has(each)))
  return html`<section id="attempts"><h2>Attempts and verdicts</h2>${entries.length > 0 ? entries : html`<p>No attempt has started.</p>`}</section>`
}

const warnings = ({ count, warnings }: Details) =>
  warnings.size > 0 &&
  html`<section id="warnings"><h2>Warnings${count.warnings > warnings.size && html` <span class="note">${warnings.size} of ${count.warnings}</span>`}</h2>${[
    ...warnings
  ].map(
    ([n, { at, attempt, message, ranks = [], stacks = [], topic }]) =>
      html`<details id="warning-${n}"><summary><b>${attempt}</b><span class="tag warning">${clip(topic, 20)}</span><span class="what">${clip(message, maxLine)}</span></summary><p class="note">${time(at)}</p>${stacksOf(stacks, ranks)}</details>`
  )}</section>`

const charts = ({ chartsLeftOut, series }: Details, data: PageData) => {
  const notFinite = [...series.values()].map((each) => each.notFinite)
  return (
    data.charts.length > 0 &&
    html`<section id="metrics"><h2>Metrics <span class="note">the mean over ranks, and its range${chartsLeftOut && `; the first ${limits.charts} names only`}</span>${
      data.charts.some(({ step }) => step.some((each) => each !== null)) &&
      html`<span class="key note" id="against">against <label><input type="radio" name="against" value="time" checked autocomplete="off"> time</label> <label><input type="radio" name="against" value="steps" autocomplete="off"> steps</label></span>`
    }</h2>
<div class="charts">${data.charts.map(
      ({ name }, n) =>
        html`<figure><figcaption><b>${name}</b>${(notFinite[n] ?? 0) > 0 && html`<span class="tag failed">${notFinite[n]} not finite</span>`}<output class="note"></output></figcaption><div class="chart"></div></figure>`
    )}</div></section>`
  )
}

/** The whole report. Its content security policy lets the browser run this one script, and fetch nothing. */
export const renderPage = (run: Run, details: Details, name: string, { script, style }: Assets): string => {
  const data = details.pageData(run)
  const { detail, tone, word } = headlineOf(run)
  const { command, failure, runId, schedulerId } = run.result
  // An attempt's failure leads the troubles.
  const isOutside = failure && failure.message !== run.result.attempts.at(-1)?.failure?.message
  const hash = createHash("sha256").update(script).digest("base64")
  return html`<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-${hash}'">
<meta name="generator" content="Regroup report 1"><title>${name}: ${word}</title><style>${new Markup(style)}</style></head>
<body><main>
<header><h1>${name} <span class="tag ${tone}">${word}</span></h1>
<p class="note">${detail && `${detail} · `}${data.origin > 0 && html`began ${time(data.origin)} · `}${run.supervisor === "alive" && html`as of ${time(run.now)} · `}run id ${clip(runId, 100)}${schedulerId && ` · job ${clip(schedulerId, 100)}`}${command && html` · <code>${clip(command, 300)}</code>`}</p>
${isOutside && html`<p class="cause">${clip(failure.message, maxLine)}</p>`}
${run.damage && html`<p><span class="tag warning">journal</span> ${run.damage}</p>`}</header>
${troubles(run, details)}
${figures(run, details)}
${
  run.goodput.wall > 0 && [
    goodput(run),
    html`<section id="timeline"><h2>Timeline <span class="note">drag to zoom, double-click to reset</span>
<span class="key note"><i class="fault">✕</i> cause <i class="warned">▲</i> warning <i class="checkpoint">◆</i> checkpoint</span></h2>
<div id="lanes" role="img" aria-label="The phases of each attempt, by rank"></div><noscript>The timeline and the charts need JavaScript.</noscript></section>`
  ]
}
${charts(details, data)}
${attempts(run, details)}
${warnings(details)}
</main><div id="tip" hidden></div>
<script type="application/json" id="data">${jsonMarkup(data)}</script>
<script>${new Markup(script)}</script>
</body></html>
`.text
}
