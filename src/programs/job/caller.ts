import { join } from "node:path"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import { follow } from "../../layers/journal/feed.js"
import { callerLauncher } from "../../layers/worker-group/launchers/warm/caller.js"
import { processLayer } from "../../layers/worker-group/process/processes.js"
import type { ProcessOptions } from "../../layers/worker-group/spec/options.js"
import { keepVerdict } from "./verdictFile.js"

/** The caller holds our standard input. Once it is gone nobody wants the job, and a new kernel wants its devices. */
const followCaller = Effect.gen(function* () {
  yield* Effect.async<void>((resume) => {
    process.stdin.on("close", () => resume(Effect.void)).resume()
    return Effect.sync(() => process.stdin.destroy())
  })
  process.kill(process.pid, "SIGTERM")
  yield* Effect.sleep("500 millis")
  process.kill(process.pid, "SIGINT")
})

/** The workers of `regroup.launch`. `caller` is `REGROUP_CALLER`: a descriptor, a colon and a folder. */
export const callerLayer = (options: ProcessOptions, caller: string) => {
  const colon = caller.indexOf(":")
  const folder = caller.slice(colon + 1)
  return Layer.mergeAll(
    processLayer(options, callerLauncher({ descriptor: Number(caller.slice(0, colon)), folder })),
    Layer.scopedDiscard(Effect.forkScoped(followCaller)),
    Layer.scopedDiscard(follow(keepVerdict(join(folder, "verdict.json"))))
  )
}
