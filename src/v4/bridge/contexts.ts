/** Each Effect's context travels inside the other's, so an effect that crosses back finds its services again. */
import * as Context3 from "effect/Context"
import * as Context from "effect4/Context"

export class NativeContext extends Context3.Reference<NativeContext>()("effect-regroup/v4/NativeContext", {
  defaultValue: (): Context.Context<never> => Context.empty()
}) {}

export const CoreContext = Context.Reference("effect-regroup/v4/CoreContext", {
  defaultValue: (): Context3.Context<never> => Context3.empty()
})
