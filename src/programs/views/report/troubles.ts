import { plural } from "../../../errors/format.js"
import type { StoredFailure } from "../../../layers/journal/result.js"
import type { Run } from "../run.js"
import { clip } from "../terminal.js"
import type { Details } from "./details.js"
import { html, type Markup } from "./markup.js"

const limits = { items: 6, text: 400 }

/** Warnings that bear on the run's result. A hang that ended an attempt is among the failures. */
const graveTopics = ["loss", "memory", "script", "world-size"]

/** Failures are of one kind if only their numbers differ, such as those of the rank and the step. */
export const kindOf = ({ message }: StoredFailure): string => message.slice(0, limits.text).replace(/[\d.]+/g, "0")

interface Trouble {
  readonly tag: string
  readonly tone: "failed" | "warning"
  readonly text: string
  readonly link: string
  readonly count: number
  /** Whether it befell the latest attempt. */
  readonly isLast?: boolean
}

/** What went wrong, each kind once with its latest case: the end first, then failures by their number, then warnings. */
export const troubles = ({ activity, result, warnings: latest }: Run, details: Details): Markup | false => {
  const gather = (all: ReadonlyArray<Omit<Trouble, "count"> & { readonly kind: string }>) => {
    const kinds = new Map<string, Trouble>()
    for (const each of all) kinds.set(each.kind, { ...each, count: (kinds.get(each.kind)?.count ?? 0) + 1 })
    return [...kinds.values()].sort(
      (a, b) => Number(b.isLast ?? false) - Number(a.isLast ?? false) || b.count - a.count
    )
  }
  const last = result.attempts.at(-1)
  const stall = activity === "stalled" ? (latest.get("hang") ?? latest.get("silence"))?.message : undefined
  /** The warning of a hang has the stacks, and its verdict has none. */
  const linkToHang = (attempt: number, text: string) => {
    const [n] = [...details.warnings].findLast(([, { message }]) => message === text) ?? []
    return n === undefined ? `attempt-${attempt}` : `warning-${n}`
  }
  const failures = result.attempts.flatMap((each) => {
    const { attempt, diverged, failure } = each
    const hung = each.hung ?? (each === last ? stall : undefined)
    const trouble = (tag: string, text: string, link = `attempt-${attempt}`, kind = tag) =>
      ({ kind, tag, tone: "failed", text, link, isLast: each === last }) as const
    const category = failure?.category === undefined || failure.category === "unknown" ? "failed" : failure.category
    return [
      ...(diverged && category !== "numerical" ? [trouble("diverged", diverged)] : []),
      ...(hung ? [trouble("hung", hung, linkToHang(attempt, hung))] : []),
      ...(failure ? [trouble(category, failure.message, undefined, kindOf(failure))] : [])
    ]
  })
  const warnings = [...details.warnings].flatMap(([n, { message: text, topic }]) =>
    graveTopics.includes(topic) && !(topic === "loss" && result.attempts.some(({ diverged }) => diverged))
      ? ({ kind: topic, tag: topic, tone: "warning", text, link: `warning-${n}` } as const)
      : []
  )
  const all = [...gather(failures), ...gather(warnings)]
  const items = all
    .slice(0, limits.items)
    .map(
      ({ count, link, tag, text, tone }) =>
        html`<li><span class="tag ${tone}">${clip(tag, 20)}</span><a href="#${link}">${clip(text, limits.text)}</a><span class="note">${count > 1 && `${count} times`}</span></li>`
    )
  const more =
    all.length > limits.items && html`<p class="note">and ${plural(all.length - limits.items, "more kind")}, below</p>`
  return all.length > 0 && html`<section id="troubles"><h2>What went wrong</h2><ul>${items}</ul>${more}</section>`
}
