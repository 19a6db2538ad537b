import { rmSync, writeFileSync } from "node:fs"
import { Socket } from "node:net"
import { join } from "node:path"
import * as Effect from "effect/Effect"
import * as Schema from "effect/Schema"
import { JobError } from "../../../../errors/job.js"
import type { Verdict } from "../../../../services/Attempt.js"
import { startupFailure } from "../../output/pipes.js"
import type { Launcher, MakeLauncher } from "../../spec/launcher.js"
import { attachTemplate } from "./template.js"

/** A Python process inside `regroup.launch` (python/regroup/_launch). A fork of it is the job's only template. */
export interface Caller {
  /** An inherited socket that leads to the template. */
  readonly descriptor: number
  /** Where the caller looks for `ranks` and `verdict.json` once the job has ended. */
  readonly folder: string
}

const encodeError = Schema.encodeSync(JobError)

export const callerLauncher =
  ({ descriptor, folder }: Caller): MakeLauncher =>
  (host) =>
    Effect.sync(() => {
      const socket = new Socket({ fd: descriptor, readable: true, writable: true })
      const template = attachTemplate(host, socket, { _tag: "Prepare", ranks: [] })
      const verdictFile = join(folder, "verdict.json")
      /** The local rank and pid of each rank. */
      let processes: Record<number, readonly [number, number]> = {}

      const keep = ({ outcome }: Verdict) => {
        if (outcome._tag !== "Failed") return rmSync(verdictFile, { force: true })
        const { error } = outcome
        writeFileSync(verdictFile, JSON.stringify({ ...encodeError(error), message: error.message, processes }))
      }

      const launcher: Launcher = {
        start: Effect.fnUntraced(function* (attempt, specs) {
          yield* Effect.try({
            try: () => writeFileSync(join(folder, "ranks"), attempt.ranks.join(" ")),
            catch: startupFailure
          })
          const forked = yield* template.fork(specs)
          processes = Object.fromEntries(forked.map(({ pid }, index) => [attempt.ranks[index], [index, pid]]))
          // The function exists only in the caller's memory, so there is no cold start to put it on trial against.
          return forked.map((process) => ({ ...process, warm: true, onTrial: false }))
        }),
        // Without the file, the caller falls back on what the supervisor printed.
        decided: (verdict) => Effect.ignore(Effect.try(() => keep(verdict)))
      }
      return launcher
    })
