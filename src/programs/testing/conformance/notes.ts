/** How the suite hears from a worker whatever has become of its group: over a connection of its own, on loopback. */
import { connect, createServer, type Socket } from "node:net"
import { createInterface } from "node:readline"
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import { listen } from "../../../layers/platform/listen.js"

const host = "127.0.0.1"

export class NotesPort extends Context.Tag("effect-regroup/NotesPort")<NotesPort, number>() {}

/** Returns once the suite has the line. With `stayOpen`, the connection lasts as long as the thread or process does. */
export const note = (line: string, { stayOpen = false } = {}): Effect.Effect<void, never, NotesPort> =>
  Effect.flatMap(NotesPort, (port) =>
    Effect.async<void>((resume) => {
      const socket = connect({ host, port })
      socket.on("error", (error) => resume(Effect.die(error)))
      socket.once("data", () => {
        if (!stayOpen) socket.end()
        resume(Effect.void)
      })
      socket.write(`${line}\n`)
    })
  )

export const collectNotes = Effect.gen(function* () {
  const lines: Array<string> = []
  const open = new Set<Socket>()
  const server = createServer((socket) => {
    open.add(socket)
    socket.on("close", () => open.delete(socket))
    createInterface(socket)
      .on("error", () => socket.destroy())
      .on("line", (line) => {
        lines.push(line)
        socket.write("\n")
      })
  })
  yield* Effect.addFinalizer(() =>
    Effect.sync(() => {
      for (const socket of open) socket.destroy()
    })
  )
  const port = yield* Effect.orDie(listen(server, { host, port: 0 }))
  return { port, notes: () => lines.toSorted(), openConnections: () => open.size }
})
