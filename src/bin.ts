#!/usr/bin/env node
import * as Effect from "effect/Effect"
import { main } from "./programs/cli/main.js"

// A reader that has gone away, as `head` does, is no reason to end a job.
for (const stream of [process.stdout, process.stderr]) stream.on("error", () => {})

const flushed = (stream: NodeJS.WriteStream) => new Promise((resolve) => stream.write("", resolve))

void Effect.runPromise(main(process.argv.slice(2))).then(async (status) => {
  await Promise.all([flushed(process.stdout), flushed(process.stderr)])
  process.exit(status)
})
