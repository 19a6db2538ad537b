import * as Effect from "effect/Effect"
import { Journal } from "../../services/Journal.js"
import type { Settings } from "../../services/Settings.js"
import { Watchdog } from "../../services/Watchdog.js"
import type { CheckpointOptions } from "../checkpoint-store/options.js"
import type { MakeRule } from "./engine/rule.js"
import { watchAttempt } from "./engine/watch.js"
import { blame } from "./rules/blame/blame.js"
import { holds } from "./rules/blame/holds.js"
import { swallowed } from "./rules/blame/swallowed.js"
import { underlying } from "./rules/blame/underlying.js"
import { checkpoints } from "./rules/checkpoints/checkpointing.js"
import { stopping } from "./rules/checkpoints/stopping.js"
import { collectives } from "./rules/collectives/collectives.js"
import { liveness, output, progress, sections, startup } from "./rules/deadlines/liveness.js"
import { ending } from "./rules/ending.js"
import { makeHangs } from "./rules/hangs/hangs.js"
import { positions } from "./rules/progressRows.js"
import { staleRanks } from "./rules/staleRanks.js"
import { stragglers } from "./rules/stragglers/stragglers.js"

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
