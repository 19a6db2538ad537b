import type * as Layer from "effect/Layer"
import type { JobError } from "../../../errors/job.js"
import * as FixedDevices from "../../../layers/devices/FixedDevices.js"
import type { Devices } from "../../../services/Devices.js"
import type { Journal } from "../../../services/Journal.js"
import type { CommandError } from "../exit.js"
import type { Job } from "../run/plan.js"

export const devicesLayer = (job: Job): Layer.Layer<Devices, CommandError | JobError, Journal> =>
  FixedDevices.layer(job.workers)
