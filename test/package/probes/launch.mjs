// A job that is given no option, so that each is looked for among the variables.
import * as Effect from "effect/Effect"
import { launch } from "effect-regroup"

await Effect.runPromise(launch(Effect.void))
