/** Schemas of the `@effect/schema` package, in a user's project. */
import { expect, it } from "vitest"
import { expectToCompile } from "../support/examples.js"
import { root, start } from "../support/job.js"
import { project } from "../support/project.js"

const files = {
  "shared.ts": `
import * as Old from "@effect/schema/Schema"
import { Schema } from "effect"
import { toSchema } from "effect-regroup"

export class Batch extends Old.Class<Batch>("Batch")({ at: Old.Date, size: Old.Int.pipe(Old.positive()), note: Old.optional(Old.String) }) {}
export class Bad extends Old.TaggedError<Bad>()("Bad", { seed: Old.BigInt }) {}
export class Echo extends Schema.TaggedRequest<Echo>()("Echo", { payload: { batch: toSchema(Batch) }, success: toSchema(Batch), failure: toSchema(Bad) }) {}
export const schemas = { success: Old.Array(Batch), error: Bad }`,
  "worker.ts": `
import { Effect } from "effect"
import { Collective, Inbox, runWorker, toSchema } from "effect-regroup"
import { Bad, Batch, Echo, schemas } from "./shared.js"

runWorker(Effect.gen(function* () {
  const group = yield* Collective
  if (process.argv[2] === "fail") return yield* new Bad({ seed: 7n })
  if (process.argv[2] === "serve") yield* (yield* Inbox).serve(Echo, { Echo: ({ batch }) => Effect.succeed(batch) })
  const own = new Batch({ at: new Date(group.rank), size: 1 })
  const refused = yield* Effect.flip(group.broadcast(toSchema(Batch.fields.size), -1, { root: group.rank })).pipe(Effect.orDie)
  // @ts-expect-error Without toSchema, a collective takes it only at run time.
  const sizes = yield* group.allGather<number, number, never>(Batch.fields.size, 2)
  const first = yield* group.broadcast(toSchema(Batch), new Batch({ ...own, note: refused._tag + sizes }))
  return [first, ...(yield* group.allGather(toSchema(Batch), own))]
}), schemas)`,
  "main.ts": `
import { deepEqual } from "node:assert/strict"
import { Effect } from "effect"
import { launch, start, unwrapErrors } from "effect-regroup"
import { Batch, Echo, schemas } from "./shared.js"

const worker = (mode: string) => ({ module: "worker.ts", args: [mode] })
const batch = (at: number, more = {}) => new Batch({ at: new Date(at), size: 1, ...more })
await Effect.runPromise(Effect.scoped(Effect.gen(function* () {
  const results: ReadonlyArray<ReadonlyArray<Batch>> = yield* launch(worker("run"), { worldSize: 2, ...schemas })
  deepEqual(results[1], [batch(0, { note: "CollectiveUsageError2,2" }), batch(0), batch(1)])
  const seed = launch(worker("fail"), schemas).pipe(unwrapErrors, Effect.catchTag("Bad", ({ seed }) => Effect.succeed(seed)))
  deepEqual(yield* seed, 7n)
  deepEqual(yield* (yield* start(worker("serve"))).call(new Echo({ batch: batch(5) })), batch(5))
})))
console.log("all held")`
}

it("have their types", () => expectToCompile([], files))

it("carry results, failures, collectives and requests between processes", async () => {
  const tsx = `${root}/node_modules/tsx/dist/loader.mjs`
  const { stderr, stdout } = await start(process.execPath, ["--import", tsx, "main.ts"], { cwd: project(files) })
    .finished
  expect(stdout, stderr).toBe("all held\n")
})
