import { once } from "node:events"
import { createServer } from "node:net"
import { Effect, Redacted, Schema } from "effect"
import { Collective, HostedRendezvous, launch, Restart } from "effect-regroup/v4"

class BadShard extends Schema.TaggedError()("BadShard", { at: Schema.Date }) {}

const server = createServer().listen(0, "127.0.0.1")
await once(server, "listening")
const endpoint = { host: "127.0.0.1", port: server.address().port }
await once(server.close(), "close")

const worker = Effect.gen(function* () {
  const group = yield* Collective
  if (group.rank === 1 && group.attempt === 0) yield* new BadShard({ at: new Date() })
  return `attempt ${group.attempt}: ${yield* group.allReduce(1)}`
})

const node = (nodeRank) =>
  launch(worker, {
    rendezvous: HostedRendezvous.layer({
      jobId: "two",
      nodes: 2,
      nodeRank,
      endpoint,
      secret: Redacted.make("test"),
      nodeTimeout: { minutes: 1 }
    }),
    restart: Restart.byTag({ BadShard: 1 }),
    success: Schema.String,
    error: BadShard
  })

const results = await Effect.runPromise(Effect.all([node(0), node(1)], { concurrency: 2 }))
console.log(JSON.stringify(results.map((all) => [...new Set(all)])))
