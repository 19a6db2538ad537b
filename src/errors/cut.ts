/** The limits on text that comes from workers. */
import * as Predicate from "effect/Predicate"

const limits = { long: 128 * 1024, short: 4096, name: 256, metrics: 10_000 }

const longFields: ReadonlySet<string> = new Set(["traceback", "stack", "text", "lastOutput", "lastStack", "error"])

/** It keeps the start and the end, since Python has its cause last and JavaScript first. */
const cut = (text: string, limit: number): string => {
  if (text.length <= limit) return text
  const half = Math.floor(limit / 2) - 32
  const start = text.slice(0, half).replace(/[\ud800-\udbff]$/, "")
  const end = text.slice(-half).replace(/^[\udc00-\udfff]/, "")
  return `${start} [${text.length - start.length - end.length} characters left out] ${end}`
}

export const cutSummary = (text: string): string => cut(text, limits.short)
export const cutTraceback = (text: string): string => cut(text, limits.long)

const cutMetrics = (metrics: Record<string, unknown>) => {
  const names = Object.keys(metrics)
  if (names.length <= limits.metrics && names.every((name) => name.length <= limits.name)) return metrics
  return Object.fromEntries(names.slice(0, limits.metrics).map((name) => [cut(name, limits.name), metrics[name]]))
}

/** A value of the user's own, which becomes the start and end of its JSON if it is too large. */
const cutValue = (value: unknown) => {
  const json = typeof value === "string" ? value : (JSON.stringify(value) ?? "")
  return json.length <= limits.long ? value : cut(json, limits.long)
}

/**
 * The JSON form of a message or an event, with its text cut to size. With `keepExpected`, a failure's typed value stays
 * whole, for the program that will catch it.
 */
export const cutText = (json: unknown, { keepExpected = false } = {}): unknown => {
  const walk = (value: unknown, field: string): unknown => {
    if (typeof value === "string")
      return cut(value, longFields.has(field) ? limits.long : field === "message" ? 4 * limits.short : limits.short)
    if (Array.isArray(value)) return value.map((item) => walk(item, field))
    if (!Predicate.isRecord(value)) return value
    if (field === "metrics") return cutMetrics(value)
    const own = (part: unknown) => (keepExpected && value.expected === true ? part : cutValue(part))
    const isOwn = (key: string) => key === "error" && value._tag === "UserExceptionWithTraceback"
    return Object.fromEntries(
      Object.entries(value).map(([key, part]) => [key, isOwn(key) ? own(part) : walk(part, key)])
    )
  }
  return walk(json, "")
}
