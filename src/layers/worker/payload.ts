import { deserialize, serialize } from "node:v8"

/** Whether a trip through JSON gives the same value back. Deep or circular values are left to the other codec. */
export const survivesJson = (value: unknown, depth = 0): boolean => {
  if (typeof value === "number") return Number.isFinite(value) && !Object.is(value, -0)
  if (value === null || typeof value === "string" || typeof value === "boolean") return true
  if (typeof value !== "object" || depth > 32) return false
  if (Array.isArray(value)) return value.findIndex((part) => !survivesJson(part, depth + 1)) < 0
  return (
    Object.getPrototypeOf(value) === Object.prototype &&
    Object.values(value).every((part) => survivesJson(part, depth + 1))
  )
}

const cloneMark = "~"

/**
 * A value as text. JSON is the fast way; a structured clone keeps what JSON would lose, such as a loss of NaN, a
 * bigint or a typed array. It throws on what neither can hold.
 */
export const toText = (value: unknown): string =>
  survivesJson(value) ? JSON.stringify(value) : cloneMark + serialize(value).toString("base64")

export const fromText = (text: string): unknown =>
  text.startsWith(cloneMark) ? deserialize(Buffer.from(text.slice(1), "base64")) : JSON.parse(text)
