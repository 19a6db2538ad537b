import * as Duration from "effect/Duration"
import type { Settings } from "../../../services/Settings.js"

/** The limits that are judged from what a worker process says. */
const limitsOnMessages = (settings: Settings) => [
  settings.collectiveTimeout,
  settings.hangWarn,
  settings.healthCheckTimeout,
  settings.initTimeout,
  settings.progressTimeout
]

const quarterOfShortest = (limits: ReadonlyArray<Duration.Duration | "auto">) =>
  Math.min(...limits.filter((limit) => limit !== "auto").map(Duration.toMillis)) / 4

/** The milliseconds between two looks at the ranks, for a limit that is `auto`. */
export const learningTickOf = ({ collectiveTimeout, progressTimeout }: Settings): number =>
  collectiveTimeout === "auto" || progressTimeout === "auto" ? 5000 : Number.POSITIVE_INFINITY

/** The milliseconds between a process's heartbeats: four fit into every limit that they bear on. */
export const heartbeatOf = (settings: Settings): number =>
  Math.min(Duration.toMillis(settings.monitorInterval), quarterOfShortest(limitsOnMessages(settings)))

/** A suspension of the supervisor is measured to within this many milliseconds, which must be well below every limit. */
export const suspensionTickOf = (settings: Settings): number =>
  Math.max(50, Math.min(2000, quarterOfShortest([...limitsOnMessages(settings), settings.outputTimeout])))
