import * as Effect from "effect/Effect"
import * as Option from "effect/Option"
import * as Schema from "effect/Schema"
import { frameParser } from "../platform/frames.js"
import { openSocket } from "./socket.js"

/*
 * The lobby is where a process with no rank waits for one: a standby before its first attempt, a survivor between two.
 * It belongs to the job, while control connections belong to an attempt. A visit is one connection.
 */

export const lobbyVariables = {
  socket: "REGROUP_LOBBY",
  /** Names the process. Its pid would not, behind a wrapper. */
  ticket: "REGROUP_LOBBY_TICKET",
  /** 1 if the process should come back after a failed attempt. */
  inPlace: "REGROUP_LOBBY_IN_PLACE",
  /** Set until a standby has its rank. */
  standby: "REGROUP_LOBBY_STANDBY"
} as const

/** `loaded` only says that a worker's imports are over. `waiting` is answered with an `Admission`. */
export const Visit = Schema.Struct({
  ticket: Schema.String,
  state: Schema.Literal("loaded", "waiting"),
  /** The URL of the module that makes a standby, in the worker's own copy of Regroup. */
  standby: Schema.optional(Schema.String)
})
export type Visit = typeof Visit.Type

/** The variables that a cold start of the rank would have, where they differ from the last ones given. */
export const Admission = Schema.Struct({
  set: Schema.Record({ key: Schema.String, value: Schema.String }),
  unset: Schema.Array(Schema.String)
})
export type Admission = typeof Admission.Type

const visit = (state: Visit["state"], standby?: string) =>
  Effect.gen(function* () {
    const [path, ticket] = [process.env[lobbyVariables.socket], process.env[lobbyVariables.ticket]]
    if (path === undefined || ticket === undefined) return undefined
    const socket = yield* openSocket(path)
    socket.write(`${JSON.stringify({ ticket, state, standby } satisfies Visit)}\n`)
    return socket
  })

export const announceLoaded = (standby: string | undefined): Effect.Effect<void> =>
  Effect.scoped(visit("loaded", standby))

/** Waits for a rank, and takes on its environment. False if the job has no more use for this process. */
export const awaitAdmission: Effect.Effect<boolean> = Effect.gen(function* () {
  const socket = yield* visit("waiting")
  if (socket === undefined) return false
  const admission = yield* Effect.async<Option.Option<Admission>>((resume) => {
    const parse = frameParser((frame) => void resume(Effect.succeed(Schema.decodeUnknownOption(Admission)(frame))))
    socket.on("data", parse).on("close", () => resume(Effect.succeedNone))
  })
  if (Option.isNone(admission)) return false
  for (const name of admission.value.unset) delete process.env[name]
  Object.assign(process.env, admission.value.set)
  return true
}).pipe(Effect.scoped)
