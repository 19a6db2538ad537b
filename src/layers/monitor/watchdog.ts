import * as Effect from "effect/Effect"
import { Journal } from "../../services/Journal.js"
import type { Settings } from "../../services/Settings.js"
import { Watchdog } from "../../services/Watchdog.js"
import type { CheckpointOptions } from "../checkpoints/options.js"
import { checkpoints } from "../checkpoints/rule.js"
import { stopping } from "../checkpoints/stopping.js"
import { collectives } from "../collective/rule.js"
import { blame } from "./blame.js"
import { holds } from "./causes/holds.js"
import { swallowed } from "./causes/swallowed.js"
import { underlying } from "./causes/underlying.js"
import { liveness, output, progress, sections, startup } from "./deadlines.js"
import { ending } from "./ending.js"
import { makeHangs } from "./hangs/rule.js"
import { positions } from "./positions.js"
import type { MakeRule } from "./rule.js"
import { staleRanks } from "./staleRanks.js"
import { stragglers } from "./stragglers.js"
import { watchAttempt } from "./watch.js"

/** `ending` comes last, so that every other rule has heard of a request to stop before it acts on it. */
const rulesWith = (extra: ReadonlyArray<MakeRule>) => [
  blame,
  startup,
  staleRanks,
  liveness,
  progress,
  output,
  sections,
  collectives,
  makeHangs(),
  holds,
  underlying,
  swallowed,
  positions,
  stragglers,
  stopping,
  ...extra,
  ending
]

/** `extra` is for the simulator's own rules. */
export const makeWatchdog = Effect.fnUntraced(function* (
  settings: Settings,
  saving: CheckpointOptions | undefined,
  extra: ReadonlyArray<MakeRule> = []
) {
  const { record } = yield* Journal
  const rules = rulesWith([checkpoints(saving), ...extra])
  return Watchdog.of({ watch: (attempt, workers) => watchAttempt({ attempt, workers, settings, rules, record }) })
})
