import { join } from "node:path"
import type * as Layer from "effect/Layer"
import type { JobError } from "../../../errors/job.js"
import type { CheckpointOptions } from "../../../layers/checkpoint-store/options.js"
import * as RuleWatchdog from "../../../layers/watchdog/RuleWatchdog.js"
import type { Journal } from "../../../services/Journal.js"
import type { Watchdog } from "../../../services/Watchdog.js"
import type { CommandError } from "../exit.js"
import type { Job } from "../run/plan.js"

const unlessInfinite = (count: number) => (Number.isFinite(count) ? count : undefined)

const checkpoints = ({ flags, runDir }: Job): CheckpointOptions => ({
  directory: flags.checkpointDir ?? join(runDir, "checkpoints"),
  keep: unlessInfinite(flags.keepCheckpoints),
  score: flags.checkpointScore,
  order: flags.checkpointOrder,
  hashes: flags.checkpointHashes,
  rollbackAfter: unlessInfinite(flags.rollbackAfter)
})

export const watchdogLayer = (job: Job): Layer.Layer<Watchdog, CommandError | JobError, Journal> =>
  RuleWatchdog.layer({ ...job.settings, checkpoints: checkpoints(job) })
