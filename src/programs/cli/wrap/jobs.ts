/** The jobs that a wrapped command has started, each of which holds a connection to `wrap`. */
import { createServer, type Socket } from "node:net"
import { join } from "node:path"
import * as Effect from "effect/Effect"
import * as Queue from "effect/Queue"
import * as Stream from "effect/Stream"
import { listen } from "../../../layers/platform/listen.js"
import { ignoreErrors, untilClosed } from "../../../layers/platform/sockets.js"
import { privateFolder } from "../../../layers/worker-group/cleanup/tracker.js"

export const watchJobs = Effect.gen(function* () {
  const path = join(yield* privateFolder, "wrap")
  const live = new Set<Socket>()
  const started = yield* Queue.sliding<void>(1)
  let caught = false
  let lastStatus = 0
  const server = createServer((socket) => {
    caught = true
    started.unsafeOffer(undefined)
    live.add(ignoreErrors(socket))
    socket.on("data", (line) => {
      lastStatus = Number(line)
    })
    socket.on("close", () => live.delete(socket))
  })
  yield* listen(server, { path })
  return {
    path,
    started: Stream.fromQueue(started),
    caught: () => caught,
    /** The exit status of the job that ended last. */
    lastStatus: () => lastStatus,
    /** False if no job is running. */
    signal: (name: NodeJS.Signals): boolean => {
      for (const socket of live) socket.write(`${name}\n`)
      return live.size > 0
    },
    ended: Effect.repeat(
      Effect.suspend(() => Effect.forEach([...live], untilClosed)),
      { until: () => [...live].every(({ closed }) => closed) }
    )
  }
})
