import { inspect } from "node:util"
import * as Cause from "effect/Cause"
import * as Inspectable from "effect/Inspectable"
import * as Option from "effect/Option"
import { isJobError, type JobError } from "../../errors/job.js"
import { UserExceptionWithTraceback } from "../../errors/worker.js"
import type { RankIdentity } from "../../services/WorkerLink.js"

const maxSummary = 500
const maxTraceback = 64 * 1024

const clip = (text: string, limit: number) => (text.length > limit ? `${text.slice(0, limit)}…` : text)

/** Effect shows a value as JSON, and so throws on a bigint. A failure must be told whatever it holds. */
const orInspected = (value: unknown, show: () => string): string => {
  try {
    return show()
  } catch {
    return inspect(value, { breakLength: Number.POSITIVE_INFINITY, customInspect: false })
  }
}

const asText = (value: unknown) =>
  typeof value === "object" ? orInspected(value, () => Inspectable.stringifyCircular(value)) : String(value)

const fieldsOf = (error: Error) => Object.fromEntries(Object.entries(error).filter(([key]) => key !== "_tag"))

/** Any failure in one line: `RangeError: bad batch`. */
export const summarize = (error: unknown): string => {
  const text = error instanceof Error ? `${error.name}: ${error.message || asText(fieldsOf(error))}` : asText(error)
  return clip(text.split("\n", 1)[0] ?? "", maxSummary)
}

/** The last two are the core as `effect-regroup/v4` bundles it, and how Effect 4 resumes a fiber. */
const isNoise =
  /^\s+at (regroup\.\w+$|.*node_modules[\\/]effect[\\/]|.*[\\/]v4[\\/]regroup-\w+\.js:|AsyncResource\.runInAsyncScope )/

/** Effect's own rendering, less its run loop and Regroup's spans, and with the function names that it drops. */
const tracebackOf = (cause: Cause.Cause<unknown>, error: unknown): string => {
  const stack = error instanceof Error ? (error.stack ?? "") : ""
  const named = stack.matchAll(/at EffectPrimitive\w*\.(?!effect_)(\w+)(?: \[as \w+\])? \((.+)\)/g)
  const frames = new Map([...named].map(([, name, place]) => [`    at ${place}`, `    at ${name} (${place})`]))
  return orInspected(error, () => Cause.pretty(cause, { renderErrorCause: true }))
    .split("\n")
    .flatMap((line) => (isNoise.test(line) ? [] : [frames.get(line) ?? line]))
    .join("\n")
}

/**
 * What a rank reports for a cause. Regroup's own errors stand as they are. Anything else is the user's: the first
 * failure is the error, and the traceback holds the whole cause, with any finalizer that failed after it.
 */
export const toJobError = ({ host, rank }: RankIdentity, cause: Cause.Cause<unknown>): JobError => {
  const where = { ranks: [rank], host }
  if (Cause.isInterruptedOnly(cause)) {
    const summary = "an interruption that did not come from the supervisor"
    return new UserExceptionWithTraceback({ ...where, summary, traceback: Cause.pretty(cause) })
  }
  const error = Cause.originalError(Cause.squash(cause))
  if (isJobError(error)) return error
  return new UserExceptionWithTraceback({
    ...where,
    summary: summarize(error),
    traceback: clip(tracebackOf(cause, error), maxTraceback),
    error,
    expected: Option.isSome(Cause.failureOption(cause))
  })
}
