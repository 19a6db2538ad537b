import { createHash } from "node:crypto"
import { mkdirSync } from "node:fs"
import { resolve } from "node:path"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import * as Schedule from "effect/Schedule"
import { InsufficientClusterResourcesError, RankTableError } from "../../errors/devices.js"
import { formatLimit, formatRanks } from "../../errors/format.js"
import { Devices, type Placement } from "../../services/Devices.js"
import type { Journal } from "../../services/Journal.js"
import { defaultSettings } from "../../services/Settings.js"
import { describeCause, replaceFile } from "../platform/files.js"
import { formatJson, quote, refusal } from "./json.js"
import { makeSayOnce } from "./notices.js"
import type { Sources } from "./survey.js"
import { fit } from "./table/fit.js"
import { findServer } from "./table/server.js"

export interface Options extends Sources {
  /** Where the fitted tables go. */
  readonly directory: string
  /** This server in the table. By default the only one, or the one that has an address of this machine. */
  readonly serverId?: string | undefined
  /** How long to wait for files that are still being written. 15 minutes by default. */
  readonly startupTimeout?: Duration.DurationInput | undefined
  /** Whether the job spans the table's servers, so that this one may be left without a worker. */
  readonly spansServers?: boolean | undefined
}

const pollInterval = "250 millis"

/** Named by its content and written every time, so that no attempt can pick up another's table. */
const writeFitted = (directory: string, json: unknown) => {
  const text = formatJson(json)
  const file = resolve(directory, `${createHash("sha256").update(text).digest("hex").slice(0, 16)}.json`)
  return Effect.try({
    try: () => {
      mkdirSync(directory, { recursive: true })
      replaceFile(file, text)
      return file
    },
    catch: (cause) => refusal(file, `the fitted table cannot be written: ${describeCause(cause)}`)
  })
}

const make = Effect.fnUntraced(function* (options: Options) {
  // Every worker imports this module through the index, and should not wait for the text decoder to load.
  const { survey } = yield* Effect.promise(() => import("./survey.js"))
  const sayOnce = yield* makeSayOnce
  const timeout = Duration.decode(options.startupTimeout ?? defaultSettings.startupTimeout)

  const surveyWhenWritten = Effect.suspend(() => survey(options)).pipe(
    Effect.tapError(({ error, pending }) =>
      pending ? sayOnce("info", `waiting for ${error.file}: ${error.reason}`) : Effect.void
    ),
    Effect.retry({ while: ({ pending }) => pending, schedule: Schedule.upTo(Schedule.spaced(pollInterval), timeout) }),
    Effect.mapError(({ error, pending }) =>
      pending
        ? new RankTableError({
            ...error,
            reason: `${error.reason}. ${formatLimit("--startup-timeout (startupTimeout)", timeout)}`
          })
        : error
    )
  )

  const place = Effect.gen(function* () {
    const { faulty, need, size, table, variables, warnings } = yield* surveyWhenWritten
    for (const warning of warnings) yield* sayOnce("warning", warning)
    const server = yield* findServer(table, options.rankTable, options.serverId)
    const renumbered = yield* fit(table, need, faulty)
    const own = server.devices
      .map(({ id, rank }) => ({ id, rank: renumbered.get(rank) ?? -1 }))
      .filter(({ rank }) => rank >= 0)
      .sort((a, b) => a.rank - b.rank)
    const firstRank = own[0]?.rank ?? renumbered.size

    if (options.spansServers && own.some(({ rank }, index) => rank !== firstRank + index)) {
      return yield* refusal(options.rankTable, `the ranks of the server ${quote(server.id)} must be consecutive`)
    }
    if (!options.spansServers && own.length === 0) {
      const reason = `the fitted table keeps no device of the server ${quote(server.id)}`
      return yield* new InsufficientClusterResourcesError({ ranks: [], needed: need, available: 0, reason })
    }
    if (!options.spansServers && own.length < renumbered.size) {
      yield* sayOnce(
        "warning",
        "the rank table has other servers, whose workers this job does not supervise: see --nnodes"
      )
    }
    if (renumbered.size < size) {
      const without = faulty.size === 0 ? "" : `, without the faulty ${formatRanks([...faulty])}`
      yield* sayOnce("info", `running on ${renumbered.size} of ${size} devices${without}; a replica needs ${need}`)
    }
    const file = yield* writeFitted(options.directory, table.rewrite(renumbered))
    const shared = { ...variables, RANK_TABLE_FILE: file, RANK_SIZE: `${renumbered.size}` }
    const workers = own.map(({ id, rank }) => ({ ...shared, RANK_ID: `${rank}`, DEVICE_ID: `${id}` }))
    return { workers, firstRank, worldSize: renumbered.size } satisfies Placement
  }).pipe(Effect.withSpan("regroup.devices.place", { captureStackTrace: false }))

  return Devices.of({ place, check: Effect.void })
})

/** One worker for each device that remains on this server, once an Ascend rank table is fitted to the faults. */
export const layer = (options: Options): Layer.Layer<Devices, never, Journal> => Layer.effect(Devices, make(options))
