import type { MetricPair } from "effect/MetricPair"
import * as MetricState from "effect/MetricState"
import * as Option from "effect/Option"

type Labels = ReadonlyArray<{ readonly key: string; readonly value: string }>

const number = (value: number | bigint) =>
  String(value)
    .replace(/^Infinity$/, "+Inf")
    .replace(/^-Infinity$/, "-Inf")

/** The three escapes of the text format. With them no value can end its label or its line. */
const escaped = (text: string) => text.replace(/["\\]/g, "\\$&").replace(/\n/g, "\\n")

const sample = (name: string, labels: Labels, value: number | bigint) => {
  const pairs = labels.map(({ key, value }) => `${key}="${escaped(value)}"`).sort()
  return `${name}${pairs.length === 0 ? "" : `{${pairs.join(",")}}`} ${number(value)}`
}

const describe = ({ metricKey: { name, tags }, metricState: state }: MetricPair.Untyped) => {
  if (MetricState.isCounterState(state)) return { type: "counter", lines: [sample(name, tags, state.count)] }
  if (MetricState.isGaugeState(state)) return { type: "gauge", lines: [sample(name, tags, state.value)] }
  if (!MetricState.isHistogramState(state)) return undefined
  const buckets = [...state.buckets.filter(([bound]) => Number.isFinite(bound)), [Infinity, state.count] as const]
  const lines = buckets.map(([bound, count]) =>
    sample(`${name}_bucket`, [...tags, { key: "le", value: number(bound) }], count)
  )
  return {
    type: "histogram",
    lines: [...lines, sample(`${name}_sum`, tags, state.sum), sample(`${name}_count`, tags, state.count)]
  }
}

/** Regroup's metrics in Prometheus's text format. Effect's own, about fibers, are left out. */
export const renderPrometheus = (snapshot: ReadonlyArray<MetricPair.Untyped>): string => {
  const families = new Map<string, Array<string>>()
  for (const pair of snapshot) {
    const { description, name } = pair.metricKey
    const found = name.startsWith("regroup_") ? describe(pair) : undefined
    if (found === undefined) continue
    const head = [`# HELP ${name} ${Option.getOrElse(description, () => name)}`, `# TYPE ${name} ${found.type}`]
    families.set(name, [...(families.get(name) ?? head), ...found.lines])
  }
  return [...families.keys()]
    .sort()
    .flatMap((name) => families.get(name) ?? [])
    .map((line) => `${line}\n`)
    .join("")
}
