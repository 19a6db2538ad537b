#!/usr/bin/env node
import * as Effect from "effect/Effect"
import { main } from "./programs/cli/main.js"

// A reader that has gone away, as `head` does, is no reason to end a job.
for (const stream of [process.stdout, process.stderr]) stream.on("error", () => {})
// Unheard, one would open Node's debugger and the other would end the process.
for (const signal of ["SIGUSR1", "SIGUSR2"]) process.on(signal, () => {})

void Effect.runPromise(main(process.argv.slice(2))).then((status) => process.exit(status))
