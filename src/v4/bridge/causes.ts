import * as Cause3 from "effect/Cause"
import * as Exit3 from "effect/Exit"
import * as FiberId3 from "effect/FiberId"
import * as Cause from "effect4/Cause"
import * as Exit from "effect4/Exit"
import { errorToCore } from "./coreErrors.js"
import { errorFromCore } from "./nativeErrors.js"

/** A cause that comes back unchanged is itself again, with the frames that Effect 4 noted on it. */
const origins = new WeakMap<Cause3.Cause<unknown>, Cause.Cause<unknown>>()

const reasonToCore = (reason: Cause.Reason<unknown>): Cause3.Cause<unknown> => {
  if (reason._tag === "Fail") return Cause3.fail(errorToCore(reason.error))
  return reason._tag === "Die" ? Cause3.die(errorToCore(reason.defect)) : Cause3.interrupt(FiberId3.none)
}

export const causeToCore = (cause: Cause.Cause<unknown>): Cause3.Cause<unknown> => {
  if (cause.reasons.length === 0) return Cause3.empty
  const converted = cause.reasons.map(reasonToCore).reduce((all, next) => Cause3.sequential(all, next))
  origins.set(converted, cause)
  return converted
}

const unwrap = (error: unknown) => errorFromCore(Cause3.originalError(error))

export const causeFromCore = (cause: Cause3.Cause<unknown>): Cause.Cause<unknown> =>
  origins.get(cause) ??
  Cause3.match<Cause.Cause<unknown>, unknown>(cause, {
    onEmpty: Cause.empty,
    onFail: (error) => Cause.fail(unwrap(error)),
    onDie: (defect) => Cause.die(unwrap(defect)),
    onInterrupt: () => Cause.interrupt(),
    onSequential: Cause.combine,
    onParallel: Cause.combine
  })

export const exitToCore = <A>(exit: Exit.Exit<A, unknown>): Exit3.Exit<A, unknown> =>
  exit._tag === "Success" ? Exit3.succeed(exit.value) : Exit3.failCause(causeToCore(exit.cause))

export const exitFromCore = <A>(exit: Exit3.Exit<A, unknown>): Exit.Exit<A, unknown> =>
  exit._tag === "Success" ? Exit.succeed(exit.value) : Exit.failCause(causeFromCore(exit.cause))
