import { mkdirSync, writeFileSync } from "node:fs"
import { join } from "node:path"
import { Schema } from "effect"
import { JobEvent } from "../../src/services/Journal.js"
import { workspace } from "../support/job.js"

const encode = Schema.encodeSync(JobEvent)

/** A run folder with nothing but a journal of these events, a tenth of a second apart. */
export const storedRun = (events: ReadonlyArray<JobEvent>, folder = workspace()): string => {
  const lines = events.map((event, n) => `${JSON.stringify({ version: 1, at: 1.7e12 + n * 100, ...encode(event) })}\n`)
  mkdirSync(join(folder, "events"), { recursive: true })
  writeFileSync(join(folder, "events", "a.jsonl"), lines.join(""))
  return folder
}
