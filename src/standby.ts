/*
 * A standby is `node --import standby.js WORKER`. This file loads Effect and Regroup, which is most of a worker's
 * start-up, and holds the process until it has a rank. Node then loads the worker's own module as in a cold start.
 */
import { isMainThread } from "node:worker_threads"
import * as Effect from "effect/Effect"
import { awaitAssignment, poolVariables } from "./layers/worker/pool.js"

if (isMainThread && process.env[poolVariables.standby] !== undefined) {
  const own = process.execArgv.indexOf(import.meta.url)
  // Children and threads inherit these options.
  if (own > 0) process.execArgv.splice(own - 1, 2)
  await Promise.all([import("effect"), import("./index.js")])
  if (!(await Effect.runPromise(awaitAssignment))) process.exit(0)
}
