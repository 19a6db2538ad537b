/** The entry point of the bundle that `bin.ts` loads. */
import * as Effect from "effect/Effect"
import { main } from "./main.js"

// A reader that has gone away, as `head` does, is no reason to end a job.
for (const stream of [process.stdout, process.stderr]) stream.on("error", () => {})

void Effect.runPromise(main(process.argv.slice(2))).then((status) => process.exit(status))
