import { execFile } from "node:child_process"
import { closeSync, constants, existsSync, openSync, readSync } from "node:fs"
import { type OnReadOpts, Socket, type SocketConstructorOpts } from "node:net"
import { join } from "node:path"
import * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"
import type { WorkerGroupStartupFailedError } from "../../../errors/worker.js"
import type { Outlet } from "../spec/launcher.js"
import { startupFailure } from "../spec/startupFailure.js"

/*
 * Ranks write to named pipes. Node's own "pipes" are sockets, on which `> /dev/stderr` fails, and a process that is not
 * our child could not be given one.
 */

export interface Outlets {
  readonly take: (count: number) => Effect.Effect<ReadonlyArray<Outlet>, WorkerGroupStartupFailedError>
  /** Keeps an outlet that no process holds for the next attempt, which then need not wait for `mkfifo`. */
  readonly takeBack: (outlet: Outlet) => void
}

export const makeOutlets = (folder: string): Effect.Effect<Outlets, never, Scope.Scope> =>
  Effect.gen(function* () {
    const free: Array<Outlet> = []
    // While we hold both ends, opening one never blocks, a writer gets no SIGPIPE, and a reader no end of file.
    const held: Array<number> = []
    let made = 0
    yield* Effect.addFinalizer(() => Effect.sync(() => held.forEach(closeSync)))

    const make = Effect.fnUntraced(function* (count: number) {
      const outlets = Array.from({ length: count }, () => join(folder, `${made++}`)).map((stem) => ({
        stdout: `${stem}.out`,
        stderr: `${stem}.err`
      }))
      const paths = outlets.flatMap(({ stderr, stdout }) => [stdout, stderr])
      const env = { PATH: `/usr/bin:/bin:${process.env.PATH}` }
      yield* Effect.async<void, WorkerGroupStartupFailedError>((resume) => {
        execFile("mkfifo", paths, { env }, (error, _stdout, stderr) =>
          resume(error ? Effect.fail(startupFailure(stderr.split("\n")[0] || error)) : Effect.void)
        )
      })
      yield* Effect.try({
        try: () => {
          for (const path of paths) held.push(openSync(path, constants.O_RDWR))
        },
        catch: startupFailure
      })
      return outlets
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
      takeBack: (outlet) => void free.push(outlet)
    }
  })

export interface PipeReader {
  /** Reads what is in the pipe now. After a writer's exit that is all it wrote, whoever else still holds the pipe. */
  readonly drain: () => void
  readonly resume: () => void
  readonly close: () => void
}

const buffer = Buffer.allocUnsafe(64 * 1024)

/** A pipe holds 64 KiB unless it was enlarged, and then at most 1 MiB. More than that is from a living writer. */
const readsPerDrain = 17

/** `onChunk` must not keep its chunk. If it returns false, reading pauses until `resume`. */
export const readPipe = (path: string, onChunk: (chunk: Buffer) => boolean): PipeReader => {
  const fd = openSync(path, constants.O_RDONLY | constants.O_NONBLOCK)
  const options: SocketConstructorOpts & { onread: OnReadOpts } = {
    fd,
    readable: true,
    writable: false,
    onread: { buffer, callback: (size) => onChunk(buffer.subarray(0, size)) }
  }
  const socket = new Socket(options).on("error", () => {})
  const readNow = () => {
    try {
      return socket.destroyed ? 0 : readSync(fd, buffer)
    } catch {
      return 0
    }
  }
  const drain = () => {
    for (let reads = 0; reads < readsPerDrain; reads++) {
      const size = readNow()
      if (size === 0) return
      onChunk(buffer.subarray(0, size))
    }
  }
  return {
    drain,
    resume: () => void socket.resume(),
    close: () => {
      drain()
      socket.destroy()
    }
  }
}
