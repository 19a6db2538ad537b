import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import type * as Scope from "effect/Scope"
import type { Feed } from "../../layers/journal/feed.js"
import { openRunFolder } from "../../layers/journal/writer.js"
import { Journal } from "../../services/Journal.js"
import { type CommandError, UsageError } from "../cli/exit.js"
import type { Meeting } from "../cli/run/meeting.js"
import type { Job } from "../cli/run/plan.js"

export const journalLayer = (job: Job, meeting: Meeting): Layer.Layer<Journal | Feed, CommandError> =>
  Layer.mapError(
    Layer.scopedContext(openRunFolder({ directory: job.runDir, runId: job.runId, job: meeting.instance })),
    ({ message }) => new UsageError({ message })
  )

/** Starts what follows the journal besides the console. It runs before the first attempt. */
export const observe = ({
  flags: { metricsPort }
}: Job): Effect.Effect<void, CommandError, Journal | Feed | Scope.Scope> =>
  Effect.gen(function* () {
    if (metricsPort === "off") return
    const { serveMetrics } = yield* Effect.promise(() => import("../views/metricsServer.js"))
    const host = metricsPort.host.includes(":") ? `[${metricsPort.host}]` : metricsPort.host
    const port = yield* Effect.mapError(
      serveMetrics(metricsPort),
      ({ message }) =>
        new UsageError({ message: `--metrics-port ${host}:${metricsPort.port} cannot be used: ${message}` })
    )
    const message = `metrics are at http://${host}:${port}/metrics`
    yield* (yield* Journal).record({ _tag: "Notice", level: "info", topic: "metrics", message })
  })
