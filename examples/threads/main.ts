/**
 * Three ranks on worker threads, one of which blocks its event loop for good in the first attempt.
 *
 *   npx esbuild examples/threads/main.ts --bundle --platform=node --format=esm --packages=external --outfile=dist/threads.js
 *   node dist/threads.js
 */
import { isMainThread } from "node:worker_threads"
import { Effect } from "effect"
import { Collective, launch, runRank } from "effect-regroup"
import { connections, threadGroup } from "./threadGroup.js"

const worker = Effect.gen(function* () {
  const group = yield* Collective
  yield* group.barrier
  if (group.attempt === 0 && group.rank === 1) for (;;);
  return `${yield* group.allReduce(group.rank)} in attempt ${group.attempt}`
})

if (isMainThread) {
  const module = new URL(import.meta.url)
  const limits = { restart: 1, collectiveTimeout: "1 second", shutdownTimeout: "500 millis" } as const
  console.log(await Effect.runPromise(launch(module, { worldSize: 3, workerGroup: threadGroup(module), ...limits })))
} else process.exit(await Effect.runPromise(runRank(worker, connections)))
