import * as Effect from "effect/Effect"
import * as Option from "effect/Option"
import * as Schema from "effect/Schema"
import { readFrames } from "../platform/frames.js"
import { connectUnix } from "../platform/sockets.js"

/*
 * The worker's end of the process pool, whose other end is worker-group/launchers/reuse.ts. A process with no rank
 * waits there for one: a standby before its first attempt, a survivor between two. The pool's socket lasts for the
 * whole job, unlike a control connection, and each message to it has a connection of its own.
 *
 * A worker may have another release of Regroup than its supervisor, so the variables and fields keep their names.
 */

export const poolVariables = {
  socket: "REGROUP_LOBBY",
  /** Identifies the process. Its pid would not, behind a wrapper. */
  id: "REGROUP_LOBBY_TICKET",
  /** 1 if the process should come back after a failed attempt. */
  inPlace: "REGROUP_LOBBY_IN_PLACE",
  /** Set until a standby has its rank. */
  standby: "REGROUP_LOBBY_STANDBY"
} as const

/** `loaded` only says that a worker's imports are over. `waiting` is answered with an `Assignment`. */
export const PoolMessage = Schema.Struct({
  id: Schema.String.pipe(Schema.propertySignature, Schema.fromKey("ticket")),
  state: Schema.Literal("loaded", "waiting"),
  /** The URL of the module that makes a standby, in the worker's own copy of Regroup. */
  standby: Schema.optional(Schema.String)
})
type PoolMessage = typeof PoolMessage.Type

/** Gives a process its rank: the variables that a cold start would have, where they differ from the last ones given. */
export const Assignment = Schema.Struct({
  set: Schema.Record({ key: Schema.String, value: Schema.String }),
  unset: Schema.Array(Schema.String)
})
export type Assignment = typeof Assignment.Type

/** Gives the connection, or nothing if the job has no pool. */
const tellPool = (state: PoolMessage["state"], standby?: string) =>
  Effect.gen(function* () {
    const [path, id] = [process.env[poolVariables.socket], process.env[poolVariables.id]]
    if (path === undefined || id === undefined) return undefined
    const socket = yield* connectUnix(path)
    socket.write(`${JSON.stringify({ ticket: id, state, standby } satisfies typeof PoolMessage.Encoded)}\n`)
    return socket
  })

export const announceLoaded = (standby: string | undefined): Effect.Effect<void> =>
  Effect.scoped(tellPool("loaded", standby))

/** Waits for a rank, and takes on its environment. False if the job has no more use for this process. */
export const awaitAssignment: Effect.Effect<boolean> = Effect.gen(function* () {
  const socket = yield* tellPool("waiting")
  if (socket === undefined) return false
  const assignment = yield* Effect.async<Option.Option<Assignment>>((resume) => {
    readFrames(socket, (frame) => void resume(Effect.succeed(Schema.decodeUnknownOption(Assignment)(frame))))
    socket.on("close", () => resume(Effect.succeedNone))
  })
  if (Option.isNone(assignment)) return false
  for (const name of assignment.value.unset) delete process.env[name]
  Object.assign(process.env, assignment.value.set)
  return true
}).pipe(Effect.scoped)
