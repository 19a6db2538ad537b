/** The core's errors, and the way to them from those of `effect-regroup/v4`. */
import * as Duration3 from "effect/Duration"
import * as Duration from "effect4/Duration"
import * as Predicate from "effect4/Predicate"
import * as Core from "../../index.js"

const classes = [...Core.JobError.members, Core.RunFolderError, Core.RequestError, Core.ResizeError]

export type CoreError = InstanceType<(typeof classes)[number]>

export const coreClassOf = (tag: CoreError["_tag"]) => {
  const found = classes.find((each) => each._tag === tag)
  if (found === undefined) throw new Error(`the core has no ${tag}`)
  return found
}

export const isCoreError = (value: unknown): value is CoreError =>
  value instanceof Error && classes.some((each) => value instanceof each)

/** An error of `effect-regroup/v4` has the core's class under this key. */
export const coreClass = Symbol("coreClass")

interface NativeError extends Error {
  readonly [coreClass]: new (fields: object, options: { readonly disableValidation: true }) => CoreError
}

const isNativeError = (value: unknown): value is NativeError => Predicate.hasProperty(value, coreClass)

/** Converts the parts of plain data and the fields of an error. What a worker failed with is the user's, and stays. */
export const mapParts = (value: object, convert: (part: unknown) => unknown): object => {
  if (Array.isArray(value)) return value.map(convert)
  const kept = Predicate.isTagged(value, "UserExceptionWithTraceback") ? "error" : undefined
  // `Error` makes a field of this name one that is not listed.
  const parts = Object.entries(
    value instanceof Error && Object.hasOwn(value, "cause") ? { ...value, cause: value.cause } : value
  )
  return Object.fromEntries(parts.map(([key, part]) => [key, key === kept ? part : convert(part)]))
}

export const isPlain = (value: unknown): value is object =>
  Array.isArray(value) || (Predicate.isObjectKeyword(value) && Object.getPrototypeOf(value) === Object.prototype)

/** Each error that has crossed, and the same error on the other side. One that crosses back is itself again. */
export const twins = new WeakMap<Error, Error>()

export const pair = <E extends Error>(error: Error, twin: E): E => {
  twins.set(error, twin).set(twin, error)
  return Object.defineProperty(twin, "stack", { value: error.stack, writable: true, configurable: true })
}

export const dataToCore = (value: unknown): unknown => {
  if (Duration.isDuration(value)) return Duration3.millis(Duration.toMillis(value))
  return isPlain(value) ? mapParts(value, dataToCore) : errorToCore(value)
}

/** Anything but an error of Regroup's stays as it is. */
export function errorToCore(error: Error & { readonly _tag: Core.JobError["_tag"] }): Core.JobError
export function errorToCore(error: Error): Error
export function errorToCore(error: unknown): unknown
export function errorToCore(error: unknown): unknown {
  if (!isNativeError(error)) return error
  return twins.get(error) ?? pair(error, new error[coreClass](mapParts(error, dataToCore), { disableValidation: true }))
}
