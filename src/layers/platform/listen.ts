import type { Server } from "node:net"
import * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"

/** A TCP port, on every interface unless there is a host; or a Unix socket. */
export type Address = { readonly port: number; readonly host: string | undefined } | { readonly path: string }

/**
 * Keeps `server` listening until the scope closes. It gives the port that was bound, which is 0 for a Unix socket.
 * Open connections are the caller's to close.
 */
export const listen = (server: Server, address: Address): Effect.Effect<number, Error, Scope.Scope> =>
  Effect.acquireRelease(
    Effect.async<number, Error>((resume) => {
      server.on("error", (error) => resume(Effect.fail(error)))
      // All of a job's ranks may connect at once. In a worker of Node's `cluster`, the socket must not be shared.
      server.listen({ ...address, backlog: 4096, exclusive: true }, () => {
        const bound = server.address()
        resume(Effect.succeed(typeof bound === "object" && bound !== null ? bound.port : 0))
      })
    }),
    () => Effect.sync(() => server.close())
  )
