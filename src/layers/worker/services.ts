import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"
import { Checkpoints } from "../../services/Checkpoints.js"
import { Collective } from "../../services/Collective.js"
import { DeviceStream } from "../../services/DeviceStream.js"
import { Inbox } from "../../services/Inbox.js"
import { Monitor } from "../../services/Monitor.js"
import { Recovery } from "../../services/Recovery.js"
import { Snapshots } from "../../services/Snapshots.js"
import type { WorkerLink } from "../../services/WorkerLink.js"
import { makeCheckpoints } from "./checkpoints.js"
import { makeMonitor, type Pulse } from "./monitor.js"
import type { Memory } from "./rankState.js"
import { type Handlers, makeWorkerInbox } from "./requests.js"
import { makeSnapshots } from "./snapshots.js"

/** What every worker is given. The `Scope` closes when the worker's attempt ends. */
export type WorkerServices =
  Checkpoints | Collective | DeviceStream | Inbox | Monitor | Recovery | Snapshots | Scope.Scope

/** One rank's services for one attempt, but for its `Scope`. */
export const makeServices = Effect.fnUntraced(function* (
  link: WorkerLink["Type"],
  collective: Collective["Type"],
  memory: Memory,
  pulse: Pulse,
  handlers: Handlers = new Set()
) {
  const { reported, ...monitor } = yield* makeMonitor(link, pulse)
  const checkpoints = yield* makeCheckpoints(link)
  const { latest, save, shouldStop } = checkpoints
  return Context.make(Collective, collective).pipe(
    Context.add(Monitor, monitor),
    Context.add(Checkpoints, { latest, save, shouldStop }),
    Context.add(Snapshots, makeSnapshots(link, checkpoints, reported)),
    Context.add(Inbox, yield* makeWorkerInbox(link, handlers)),
    Context.add(DeviceStream, memory.stream),
    Context.add(Recovery, memory.recovery(collective))
  )
})
