import { createServer, type Socket } from "node:net"
import * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"
import { listen } from "../../platform/listen.js"
import { ignoreErrors } from "../../platform/sockets.js"
import { numeric } from "../network/address.js"
import { largeShare, smallShare } from "../network/descriptors.js"
import type { Endpoint, TorchStoreOptions } from "../network/Network.js"
import { makeWaitingSockets } from "../network/waitingSockets.js"
import { limits, Refusal } from "./limits.js"
import { requestParser } from "./parser.js"
import { makeTable } from "./table.js"

/* PyTorch's store, on sockets. A job's start takes the square of its ranks in requests, so this is plain callbacks. */

/** An empty store. It gives the function that takes a connection, and closes them all with the scope. */
export const openTorchStore = ({
  onRefusal,
  worldSize
}: TorchStoreOptions): Effect.Effect<(socket: Socket) => void, never, Scope.Scope> =>
  Effect.gen(function* () {
    const table = makeTable()
    const sockets = new Set<Socket>()
    const mostSockets = largeShare(limits.connections(worldSize))
    // Every rank may have connected, and be about to speak.
    const silent = makeWaitingSockets(Math.max(worldSize, smallShare(limits.silentConnections(worldSize))))
    let unfinished = 0
    yield* Effect.addFinalizer(() =>
      Effect.sync(() => {
        for (const socket of sockets) socket.destroy()
      })
    )

    return (socket) => {
      ignoreErrors(socket)
      if (sockets.size >= mostSockets && !silent.evict()) {
        socket.destroy()
        return onRefusal(`it has ${mostSockets} connections, which is its limit (see also ulimit -Hn)`)
      }
      const parser = requestParser()
      const client = table.connect((bytes) => void (socket.writable && socket.write(bytes)))
      let held = 0
      /** What never made a request was no torch, and is not worth a word. */
      let isTorch = false

      const hold = (bytes: number) => {
        unfinished += bytes - held
        held = bytes
      }
      const answerRequests = (): Refusal | undefined => {
        // A client that does not read its answers gets no more of them.
        while (!socket.writableNeedDrain) {
          const request = parser.next()
          if (request === undefined) break
          if (request instanceof Refusal) return request
          if (!isTorch) silent.release(socket)
          isTorch = true
          const refusal = client.handle(request)
          if (refusal !== undefined) return refusal
        }
        hold(parser.held())
        return unfinished > limits.unfinishedBytes
          ? new Refusal(`unfinished requests take more than their limit of ${limits.unfinishedBytes} bytes`)
          : undefined
      }
      const work = () => {
        if (socket.destroyed) return
        socket.cork()
        const refusal = answerRequests()
        const isBehind = socket.writableNeedDrain
        socket.uncork()
        if (refusal !== undefined) {
          hold(0)
          socket.destroy()
          if (isTorch) onRefusal(refusal.reason)
        } else if (isBehind) {
          // `drain` may come at once, and the supervisor's timers must still get their turn.
          socket.pause().once("drain", () => setImmediate(work))
        } else socket.resume()
      }

      sockets.add(socket)
      silent.add(socket)
      socket.on("close", () => {
        sockets.delete(socket)
        client.leave()
        hold(0)
      })
      socket.on("data", (chunk: Buffer) => {
        parser.push(chunk)
        work()
      })
      socket.setNoDelay(true).resume()
    }
  })

/** Serves an empty store on a port of its own, until the scope closes. */
export const serveTorchStore = (
  { host, port }: Endpoint,
  options: TorchStoreOptions
): Effect.Effect<void, Error, Scope.Scope> =>
  Effect.flatMap(openTorchStore(options), (accept) =>
    Effect.asVoid(listen(createServer(accept), { host: numeric(host), port }))
  )
