import * as assert from "node:assert/strict"
import * as Predicate from "effect/Predicate"
import * as Record from "effect/Record"

/** As much of a value as the pattern speaks of. */
const project = (value: unknown, pattern: unknown): unknown => {
  if (pattern instanceof RegExp) return typeof value === "string" && pattern.test(value) ? pattern : value
  if (Array.isArray(pattern) && Array.isArray(value)) return value.map((item, index) => project(item, pattern[index]))
  if (!Predicate.isRecord(pattern) || !Predicate.isRecord(value)) return value
  return Record.map(pattern, (part, key) => project(Reflect.get(value, key), part))
}

/** Deep equality, but an object may have more fields, and a RegExp stands for the strings that it matches. */
export const assertMatches = (value: unknown, pattern: unknown): void =>
  assert.deepEqual(project(value, pattern), pattern)
