/** Runs before the rest of `effect-regroup/v4`, which would otherwise fail on whichever name it used first. */
import * as Effect from "effect4/Effect"

if (typeof Effect.runForkWith !== "function") {
  throw new Error(
    'effect-regroup/v4 is for Effect 4, but Effect 3 is installed. Import "effect-regroup" and "effect-regroup/testing" instead.'
  )
}
