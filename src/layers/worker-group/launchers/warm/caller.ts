import { writeFileSync } from "node:fs"
import { Socket } from "node:net"
import { join } from "node:path"
import * as Effect from "effect/Effect"
import type { Launcher, MakeLauncher } from "../../spec/launcher.js"
import { startupFailure } from "../../spec/startupFailure.js"
import { attachTemplate } from "./template.js"

/** A Python process inside `regroup.launch` (python/regroup/_launch). A fork of it is the job's only template. */
export interface Caller {
  /** An inherited socket that leads to the template. */
  readonly descriptor: number
  /** Where the caller looks for `ranks` once the job has ended. */
  readonly folder: string
}

export const callerLauncher =
  ({ descriptor, folder }: Caller): MakeLauncher =>
  (host) =>
    Effect.sync(() => {
      const socket = new Socket({ fd: descriptor, readable: true, writable: true })
      const template = attachTemplate(host, socket, { _tag: "Prepare", ranks: [] })
      const launcher: Launcher = {
        start: Effect.fnUntraced(function* (attempt, specs, enrol) {
          yield* Effect.try({
            try: () => writeFileSync(join(folder, "ranks"), attempt.ranks.join(" ")),
            catch: startupFailure
          })
          // The function exists only in the caller's memory, so there is no cold start to put it on trial against.
          yield* template.fork(specs, (spec, process) => enrol(spec, { ...process, warm: true, onTrial: false }))
        })
      }
      return launcher
    })
