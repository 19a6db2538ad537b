/** One process of the pool in server.ts. */
import { Effect } from "effect"
import { Inbox, Monitor, runWorker } from "effect-regroup"
import { CountPrimes, TooLarge } from "./requests.js"

const most = 20_000_000

const countPrimes = (limit: number): number => {
  const struck = new Uint8Array(limit)
  let count = 0
  for (let n = 2; n < limit; n++) {
    if (struck[n]) continue
    count++
    for (let multiple = n * n; multiple < limit; multiple += n) struck[multiple] = 1
  }
  return count
}

runWorker(
  Effect.gen(function* () {
    const [inbox, monitor] = yield* Effect.all([Inbox, Monitor])
    yield* inbox.serve(CountPrimes, {
      CountPrimes: ({ limit }) =>
        limit > most
          ? new TooLarge({ most })
          : Effect.sync(() => countPrimes(limit)).pipe(monitor.section("count", { timeout: "3 seconds" }))
    })
  })
)
