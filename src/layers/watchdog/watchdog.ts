import * as Effect from "effect/Effect"
import { Journal } from "../../services/Journal.js"
import type { Settings } from "../../services/Settings.js"
import { type Save, SnapshotStore } from "../../services/SnapshotStore.js"
import { Watchdog } from "../../services/Watchdog.js"
import type { FolderOptions } from "../checkpoint-store/settings.js"
import type { JobRule, MakeRule } from "./engine/rule.js"
import { watchAttempt } from "./engine/watch.js"
import { blame } from "./rules/blame/blame.js"
import { hardware } from "./rules/blame/hardware.js"
import { holds } from "./rules/blame/holds.js"
import { swallowed } from "./rules/blame/swallowed.js"
import { underlying } from "./rules/blame/underlying.js"
import { checkpointing } from "./rules/checkpoints/checkpointing.js"
import { stoppedRanks } from "./rules/checkpoints/stoppedRanks.js"
import { stopping } from "./rules/checkpoints/stopping.js"
import { collectives } from "./rules/collectives/collectives.js"
import { learning } from "./rules/deadlines/learning.js"
import { liveness } from "./rules/deadlines/liveness.js"
import { output } from "./rules/deadlines/output.js"
import { progress } from "./rules/deadlines/progress.js"
import { sections } from "./rules/deadlines/sections.js"
import { startup } from "./rules/deadlines/startup.js"
import { degradedProbe } from "./rules/degradedProbe.js"
import { divergence } from "./rules/divergence.js"
import { draining } from "./rules/draining.js"
import { ending } from "./rules/ending.js"
import { handshake } from "./rules/handshake.js"
import { hangs } from "./rules/hangs/hangs.js"
import { hungAtStop } from "./rules/hangs/hungAtStop.js"
import { memory } from "./rules/memory.js"
import { progressRows } from "./rules/progressRows.js"
import { repeats } from "./rules/repeats.js"
import { persistAtEnd } from "./rules/snapshots/persisting.js"
import { snapshots } from "./rules/snapshots/snapshots.js"
import { staleRanks } from "./rules/staleRanks.js"
import { stragglers } from "./rules/stragglers/stragglers.js"
import { warmTrial } from "./rules/warmTrial.js"

/**
 * Rules hear events, and conclude, in this order. `warmTrial` comes first, so that the others know whether a restart is
 * free. `ending` comes last, so that the others have heard of a request to stop before it acts on it. Ranks that
 * do not start `together` can share no PyTorch group, and need not keep pace with one another.
 */
const rulesWith = (extra: ReadonlyArray<JobRule>, together: boolean): ReadonlyArray<JobRule> => [
  warmTrial,
  stoppedRanks,
  blame,
  startup,
  staleRanks,
  liveness,
  handshake,
  learning,
  progress,
  output,
  sections,
  collectives,
  ...(together ? [hangs] : []),
  degradedProbe,
  holds,
  underlying,
  swallowed,
  hardware,
  hungAtStop,
  memory,
  progressRows,
  ...(together ? [stragglers] : []),
  stopping,
  draining,
  ...extra,
  ending
]

interface Options {
  readonly checkpoints?: FolderOptions | undefined
  /** Only the failed rank starts again. The group must come from worker-group/pool/oneForOne.ts. */
  readonly oneForOne?: boolean | undefined
  /** The simulator's own rules. */
  readonly extra?: ReadonlyArray<MakeRule> | undefined
}

export const makeWatchdog = Effect.fnUntraced(function* (
  settings: Settings,
  { checkpoints, extra = [], ...options }: Options
) {
  const oneForOne = options.oneForOne ? { last: undefined } : undefined
  const { record } = yield* Journal
  const stored = yield* checkpointing(checkpoints)
  const own = [
    Effect.succeed(stored.rule),
    snapshots(stored),
    divergence(stored),
    repeats(stored),
    ...extra.map(Effect.succeed)
  ]
  const rules = yield* Effect.all(rulesWith(own, !oneForOne))
  const save: Save = (holders, runId) =>
    stored.open(runId)?.pipe(Effect.flatMap((opened) => persistAtEnd(opened, checkpoints ?? {}, holders, record))) ??
    Effect.void
  return Watchdog.of({
    watch: (attempt, workers) => watchAttempt({ attempt, workers, settings, rules, record, oneForOne }),
    finish: Effect.ignore(Effect.flatMap(Effect.serviceOptional(SnapshotStore), (store) => store.finish(save)))
  })
})
