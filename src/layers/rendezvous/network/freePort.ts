import { createServer } from "node:net"
import * as Effect from "effect/Effect"
import * as Random from "effect/Random"
import * as Schedule from "effect/Schedule"
import { WorkerGroupStartupFailedError } from "../../../errors/worker.js"
import { type Address, listen } from "../../platform/listen.js"

/** Below Linux's range for outgoing connections, and apart from torchrun's defaults of 29400 and 29500. */
const range = { first: 15_000, last: 29_000 }

const occupy = (address: Address) =>
  Effect.suspend(() => listen(createServer((socket) => socket.destroy()).unref(), address))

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
