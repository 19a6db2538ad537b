/** The entry point of the bundle that `bin.ts` loads. */
import { closeSync } from "node:fs"
import { setTimeout } from "node:timers/promises"
import { isatty } from "node:tty"
import * as Effect from "effect/Effect"
import { isDiskBusy } from "../../layers/platform/files.js"
import { main } from "./main.js"
import { stopSignal } from "./signals.js"

// A reader that has gone away, as `head` does, is no reason to end a job.
for (const stream of [process.stdout, process.stderr]) stream.on("error", () => {})
// On its way out Node restores the terminal's modes, and crashes if the terminal has hung up, unless it is closed.
const terminals = [0, 1, 2].filter(isatty)
process.on("exit", () => {
  for (const fd of terminals) if (!isatty(fd)) closeSync(fd)
})

/**
 * Node's exit waits for its threads, and so for a file system that has stalled. A signal does not, so a process that has
 * been asked to stop dies of that signal instead.
 */
const exit = async (status: number) => {
  const signal = stopSignal()
  for (let waits = 0; signal !== undefined && isDiskBusy(); waits++) {
    if (waits === 50) process.removeAllListeners(signal).kill(process.pid, signal)
    await setTimeout(10)
  }
  process.exit(status)
}

void Effect.runPromise(main(process.argv.slice(2))).then(exit)
