import { createServer, type Server } from "node:net"
import * as Effect from "effect/Effect"
import * as Random from "effect/Random"
import * as Schedule from "effect/Schedule"
import type * as Scope from "effect/Scope"
import { WorkerGroupStartupFailedError } from "../../../errors/worker.js"

/** Below Linux's range for outgoing connections, and apart from torchrun's defaults of 29400 and 29500. */
const range = { first: 15_000, last: 29_000 }

type Place = { readonly port: number; readonly host: string | undefined } | { readonly path: string }

/** Keeps `server` listening until the scope closes. */
export const listen = (server: Server, place: Place): Effect.Effect<Server, Error, Scope.Scope> =>
  Effect.acquireRelease(
    Effect.async<Server, Error>((resume) => {
      server.on("error", (error) => resume(Effect.fail(error)))
      server.listen({ ...place, backlog: 4096, exclusive: true }, () => resume(Effect.succeed(server)))
    }),
    () => Effect.sync(() => server.close())
  )

const occupy = (place: Place) => Effect.suspend(() => listen(createServer((socket) => socket.destroy()).unref(), place))

/** Fails if the port cannot be bound just now. */
export const checkPort = (port: number): Effect.Effect<void, Error> =>
  Effect.asVoid(Effect.scoped(occupy({ port, host: "127.0.0.1" })))

/**
 * A port for PyTorch's store. Rank 0 may bind it only seconds later, once it has imported torch, so finding it free is
 * not enough. The port is one that the kernel gives to nobody, and an abstract socket named after it keeps other
 * Regroup jobs off it until the scope closes.
 */
export const freePort = Effect.gen(function* () {
  const port = yield* Random.nextIntBetween(range.first, range.last)
  if (process.platform === "linux") yield* occupy({ path: `\0regroup-port-${port}` })
  yield* checkPort(port)
  return port
}).pipe(
  Effect.retry(Schedule.recurs(100)),
  Effect.mapError(
    (error) => new WorkerGroupStartupFailedError({ ranks: [], cause: `no free port was found: ${error.message}` })
  )
)
