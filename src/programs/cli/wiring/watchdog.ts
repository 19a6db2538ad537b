import type * as Layer from "effect/Layer"
import type { JobError } from "../../../errors/job.js"
import * as RuleWatchdog from "../../../layers/monitor/RuleWatchdog.js"
import type { Journal } from "../../../services/Journal.js"
import type { Watchdog } from "../../../services/Watchdog.js"
import type { CommandError } from "../exit.js"
import type { Job } from "../run/plan.js"

export const watchdogLayer = (job: Job): Layer.Layer<Watchdog, CommandError | JobError, Journal> =>
  RuleWatchdog.layer(job.settings, [])
