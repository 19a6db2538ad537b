import * as Duration from "effect/Duration"

const units: Record<string, number> = { ms: 1, s: 1000, m: 60_000, min: 60_000, h: 3_600_000, d: 86_400_000 }

/** A flag's or variable's text: seconds, or `500ms`, `10m`, `2h`. `off` and -1 are infinite. */
export const readDuration = (text: string): Duration.Duration | undefined => {
  if (text === "off" || text === "-1") return Duration.infinity
  const [, amount, unit = "s"] = /^((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?) ?(ms|s|m|min|h|d)?$/.exec(text) ?? []
  const millis = Number(amount) * (units[unit] ?? Number.NaN)
  return millis <= Number.MAX_SAFE_INTEGER ? Duration.millis(millis) : undefined
}
