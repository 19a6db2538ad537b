/**
 * An HTTP service over a pool of processes. Kill one, or stop it with SIGSTOP, and no request is lost.
 *
 *   npx tsx examples/pool/server.ts
 *   curl localhost:3000/primes/1000000
 *   curl localhost:3000/status           # has each rank's pid
 *   curl -X PUT localhost:3000/size/4
 */
import { createServer } from "node:http"
import { HttpRouter, HttpServer, HttpServerResponse } from "@effect/platform"
import { NodeHttpServer, NodeRuntime } from "@effect/platform-node"
import { Config, Effect, Layer, Schema } from "effect"
import { isJobError, type Job, Restart, start } from "effect-regroup"
import { CountPrimes } from "./requests.js"

const numberInPath = HttpRouter.schemaPathParams(
  Schema.Struct({ n: Schema.compose(Schema.NumberFromString, Schema.NonNegativeInt) })
)

const routes = (pool: Job<unknown, unknown>) =>
  HttpRouter.empty.pipe(
    HttpRouter.get(
      "/primes/:n",
      Effect.gen(function* () {
        const { n } = yield* numberInPath
        // A request whose rank is lost fails with the root cause, and goes to another rank when it is retried.
        const count = yield* pool
          .call(new CountPrimes({ limit: n }))
          .pipe(Effect.retry({ times: 3, while: isJobError }))
        return yield* HttpServerResponse.json({ count })
      })
    ),
    HttpRouter.get("/status", Effect.flatMap(pool.status, HttpServerResponse.json)),
    HttpRouter.put(
      "/size/:n",
      Effect.flatMap(numberInPath, ({ n }) => Effect.as(pool.resize(n), HttpServerResponse.empty()))
    ),
    HttpRouter.catchTags({
      TooLarge: ({ most }) => HttpServerResponse.text(`the limit may be ${most} at most`, { status: 400 }),
      ResizeError: ({ message }) => HttpServerResponse.text(message, { status: 400 })
    })
  )

const main = Effect.gen(function* () {
  const pool = yield* start(new URL("worker.ts", import.meta.url), {
    worldSize: 2,
    recovery: "one-for-one",
    restart: Restart.window(20, "1 minute"),
    healthCheckTimeout: "3 seconds",
    shutdownTimeout: "1 second"
  })
  const port = yield* Config.withDefault(Config.integer("PORT"), 3000)
  const server = NodeHttpServer.layer(createServer, { host: "127.0.0.1", port })
  yield* Layer.build(routes(pool).pipe(HttpServer.serve(), HttpServer.withLogAddress, Layer.provide(server)))
  // The service ends if the pool spends its restarts.
  yield* pool.await
})

NodeRuntime.runMain(Effect.scoped(main))
