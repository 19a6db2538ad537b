/** The way from the core's errors and data to those of `effect-regroup/v4`. */
import * as Duration3 from "effect/Duration"
import * as Errors from "../errors.js"
import { type CoreError, isCoreError, isPlain, mapParts, pair, twins } from "./coreErrors.js"
import { durationFromCore } from "./durations.js"

/** The type of an error once it has crossed. */
export type FromCore<E> = E extends CoreError ? InstanceType<(typeof Errors)[E["_tag"]]> : E

export type ToCore<E> = E extends FromCore<CoreError> & { readonly _tag: infer Tag }
  ? Extract<CoreError, { readonly _tag: Tag }>
  : E

const classes = { ...Errors }

export const dataFromCore = (value: unknown): unknown => {
  if (Duration3.isDuration(value)) return durationFromCore(value)
  return isPlain(value) ? mapParts(value, dataFromCore) : errorFromCore(value)
}

/** Anything but an error of Regroup's stays as it is. */
export function errorFromCore<E>(error: E): FromCore<E>
export function errorFromCore(error: unknown): unknown {
  if (!isCoreError(error)) return error
  const make = () => Reflect.construct(classes[error._tag], [mapParts(error, dataFromCore), { disableChecks: true }])
  return twins.get(error) ?? pair(error, make())
}
