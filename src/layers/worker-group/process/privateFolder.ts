import { existsSync, lstatSync, mkdirSync } from "node:fs"
import type { Server } from "node:net"
import * as Clock from "effect/Clock"
import * as Effect from "effect/Effect"
import { listen } from "../../platform/listen.js"
import type { ProcessHost } from "../spec/launcher.js"
import { startupFailure } from "../spec/startupFailure.js"

/** A rank's script may start another Python at any time, which then has to connect. */
const lookEvery = "10 seconds"

/** A cleaner of temporary files may delete the job's private folder, or the sockets in it. This makes them again. */
export const keepFolder = Effect.fnUntraced(function* (folder: string) {
  const servers = new Map<string, Server>()

  const restore = Effect.try({
    try: () => {
      if (!existsSync(folder)) mkdirSync(folder, { recursive: true, mode: 0o700 })
      const found = lstatSync(folder)
      // Its name is no secret by now.
      if (!found.isDirectory() || found.uid !== process.getuid?.())
        throw new Error(`${folder} is no longer the job's own`)
      // Connections that are open stay so.
      for (const [path, server] of servers)
        if (!existsSync(path)) server.close().listen({ path, backlog: 4096, exclusive: true })
    },
    catch: startupFailure
  })
  yield* Effect.ignore(restore).pipe(
    Effect.delay(lookEvery),
    Effect.forever,
    Effect.withClock(Clock.make()),
    Effect.interruptible,
    Effect.forkScoped
  )

  const keep: ProcessHost["listen"] = (server, path) =>
    Effect.zipRight(
      listen(server, { path }),
      Effect.acquireRelease(
        Effect.sync(() => void servers.set(path, server)),
        () => Effect.sync(() => servers.delete(path))
      )
    )
  return { listen: keep, restore }
})
