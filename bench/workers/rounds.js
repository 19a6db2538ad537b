// Prints the microseconds that one round takes, once the JIT has warmed up. It runs beside either Effect.
import { Effect } from "effect"

const [entry, where, rounds] = [process.argv[2], process.argv[3], Number(process.argv[4])]
const { Collective, launch, runWorker } = await import(entry)

const worker = Effect.gen(function* () {
  const group = yield* Collective
  for (let round = 0; round < rounds; round++) yield* group.allReduce(round)
  const began = performance.now()
  for (let round = 0; round < rounds; round++) yield* group.allReduce(round)
  return (1000 * (performance.now() - began)) / rounds
})

if (process.env.RANK !== undefined) runWorker(worker)
else {
  let [longest, ticked] = [0, undefined]
  // It begins once the job has, since loading its modules holds the event loop too.
  const timer = setInterval(() => {
    longest = Math.max(longest, performance.now() - (ticked ?? Number.POSITIVE_INFINITY))
    ticked = performance.now()
  }, 1)
  const program = where === "fibers" ? worker : { module: import.meta.url, args: process.argv.slice(2) }
  const [micros] = await Effect.runPromise(launch(program, { worldSize: 4 }))
  clearInterval(timer)
  console.log(JSON.stringify({ micros, longest }))
}
