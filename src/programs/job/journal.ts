import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import * as Option from "effect/Option"
import type * as Scope from "effect/Scope"
import { InputError, settingName } from "../../errors/settings.js"
import { borrowJournal } from "../../layers/journal/borrow.js"
import type { Feed } from "../../layers/journal/feed.js"
import { makeJournal } from "../../layers/journal/recorder.js"
import { type Options, openRunFolder } from "../../layers/journal/writer.js"
import { Journal } from "../../services/Journal.js"
import type { JobSettings } from "../../services/Settings.js"

/** What a run folder records of the job that uses it. */
export type RunIdentity = Omit<Options, "directory">

/**
 * For each job's journal, the application's, if it has one. A fiber worker finds its job's journal in its context, and
 * a job that it launches must not be taken for more of that job.
 */
const behind = new WeakMap<Journal["Type"], Option.Option<Journal["Type"]>>()

/** The run folder's journal, else the one in the context, else one in memory. */
export const journalLayer = (
  directory: string | undefined,
  identity: RunIdentity | undefined
): Layer.Layer<Journal | Feed, InputError> =>
  Layer.scopedContext(
    Effect.gen(function* () {
      const found = yield* Effect.serviceOption(Journal)
      const given = Option.flatMap(found, (journal) => behind.get(journal) ?? found)
      const services = yield* directory === undefined
        ? Option.match(given, { onNone: () => makeJournal(), onSome: borrowJournal })
        : Effect.mapError(openRunFolder({ ...identity, directory }), ({ message }) => new InputError({ message }))
      behind.set(Context.get(services, Journal), given)
      return services
    })
  )

/** Serves metrics until the scope closes, if there is an address for them. */
export const startMetrics = Effect.fnUntraced(function* (
  address: JobSettings["metricsPort"]
): Effect.fn.Return<void, InputError, Journal | Feed | Scope.Scope> {
  if (address === undefined) return
  const { serveMetrics } = yield* Effect.promise(() => import("../views/metricsServer.js"))
  const host = address.host.includes(":") ? `[${address.host}]` : address.host
  const port = yield* Effect.mapError(
    serveMetrics(address),
    ({ message }) =>
      new InputError({ message: `${settingName("metricsPort")} ${host}:${address.port} cannot be used: ${message}` })
  )
  const message = `metrics are at http://${host}:${port}/metrics`
  yield* (yield* Journal).record({ _tag: "Notice", level: "info", topic: "metrics", message })
})
