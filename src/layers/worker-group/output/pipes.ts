import { closeSync, constants, existsSync, openSync } from "node:fs"
import { join } from "node:path"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"
import type { WorkerGroupStartupFailedError } from "../../../errors/worker.js"
import { describeFailure, exec } from "../../platform/exec.js"
import type { PipePair } from "../spec/launcher.js"
import { startupFailure } from "../spec/startupFailure.js"

/*
 * Ranks write to named pipes. Node's own "pipes" are sockets, on which `> /dev/stderr` fails, and a process that is not
 * our child could not be given one.
 */

export interface PipePool {
  readonly take: (count: number) => Effect.Effect<ReadonlyArray<PipePair>, WorkerGroupStartupFailedError>
  /** Keeps a pair that no process holds for the next attempt, which then need not wait for `mkfifo`. */
  readonly takeBack: (pipes: PipePair) => void
}

export const makePipePool = (folder: string): Effect.Effect<PipePool, never, Scope.Scope> =>
  Effect.gen(function* () {
    const free: Array<PipePair> = []
    // While we hold both ends, opening one never blocks, a writer gets no SIGPIPE, and a reader no end of file.
    const held: Array<number> = []
    let made = 0
    yield* Effect.addFinalizer(() => Effect.sync(() => held.forEach(closeSync)))

    const make = Effect.fnUntraced(function* (count: number) {
      const pairs = Array.from({ length: count }, () => join(folder, `${made++}`)).map((stem) => ({
        stdout: `${stem}.out`,
        stderr: `${stem}.err`
      }))
      const paths = pairs.flatMap(({ stderr, stdout }) => [stdout, stderr])
      const env = { PATH: `/usr/bin:/bin:${process.env.PATH}` }
      const result = yield* exec(["mkfifo", ...paths], { env, timeout: Duration.infinity })
      if (result.status !== 0) return yield* startupFailure(result.spawnError ?? describeFailure(result))
      yield* Effect.try({
        try: () => {
          for (const path of paths) held.push(openSync(path, constants.O_RDWR))
        },
        catch: startupFailure
      })
      return pairs
    })

    return {
      take: Effect.fnUntraced(function* (count) {
        // A cleaner of temporary files may have been by, in a job that has run for weeks.
        const ready = free.splice(0, count).filter(({ stderr, stdout }) => existsSync(stdout) && existsSync(stderr))
        if (ready.length === count) return ready
        // A signal meant for the whole job can end `mkfifo` too.
        return [
          ...ready,
          ...(yield* Effect.retry(
            Effect.suspend(() => make(count - ready.length)),
            { times: 2 }
          ))
        ]
      }),
      takeBack: (pipes) => void free.push(pipes)
    }
  })
