import * as Schema from "effect/Schema"
import * as causes from "./protocol/causes.js"
import * as checkpoint from "./protocol/checkpoint.js"
import * as collective from "./protocol/collective.js"
import * as inbox from "./protocol/inbox.js"
import * as lifecycle from "./protocol/lifecycle.js"
import * as probe from "./protocol/probe.js"
import * as snapshot from "./protocol/snapshot.js"
import * as stop from "./protocol/stop.js"
import * as telemetry from "./protocol/telemetry.js"
import * as warm from "./protocol/warm.js"

/*
 * What workers and the supervisor say to each other. On a socket, a message is one line of JSON with an `attempt`
 * field beside its own. Fibers exchange the same values in memory.
 */

export const protocolVersion = 1

export const maxFrameBytes = 64 * 1024 * 1024

/** The variables through which a worker process finds its supervisor. Its rank is in `RANK`. */
export const workerVariables = { socket: "REGROUP_SOCKET", attempt: "REGROUP_ATTEMPT" } as const

export const WorkerMessage = Schema.Union(
  ...lifecycle.fromWorker,
  ...collective.fromWorker,
  ...probe.fromWorker,
  ...causes.fromWorker,
  ...checkpoint.fromWorker,
  ...snapshot.fromWorker,
  ...warm.fromWorker,
  ...stop.fromWorker,
  ...inbox.fromWorker,
  ...telemetry.fromWorker
)
export type WorkerMessage = typeof WorkerMessage.Type

export const SupervisorMessage = Schema.Union(
  ...lifecycle.toWorker,
  ...collective.toWorker,
  ...probe.toWorker,
  ...checkpoint.toWorker,
  ...snapshot.toWorker,
  ...stop.toWorker,
  ...inbox.toWorker
)
export type SupervisorMessage = typeof SupervisorMessage.Type
