/** The entry point of the bundle that `bin.ts` loads. */
import { closeSync } from "node:fs"
import { isatty } from "node:tty"
import * as Effect from "effect/Effect"
import { main } from "./main.js"

// A reader that has gone away, as `head` does, is no reason to end a job.
for (const stream of [process.stdout, process.stderr]) stream.on("error", () => {})
// On its way out Node restores the terminal's modes, and crashes if the terminal has hung up, unless it is closed.
const terminals = [0, 1, 2].filter(isatty)
process.on("exit", () => {
  for (const fd of terminals) if (!isatty(fd)) closeSync(fd)
})

void Effect.runPromise(main(process.argv.slice(2))).then((status) => process.exit(status))
