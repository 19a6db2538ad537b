import type * as Effect from "effect/Effect"
import type { CommandError } from "./exit.js"

/** A command, given the arguments after its name. */
export type Main = (args: ReadonlyArray<string>) => Effect.Effect<void, CommandError>

interface Entry {
  readonly summary: string
  readonly load: () => Promise<{ readonly main: Main }>
}

/** Each command is loaded when it is named, so that none adds to the start-up time or memory of another. */
export const commands: ReadonlyMap<string, Entry> = new Map<string, Entry>([
  ["run", { summary: "Supervise a job; the word may be left out", load: () => import("./commands/run.js") }],
  ["demo", { summary: "Watch a job survive a crash and a hang", load: () => import("./commands/demo.js") }],
  ["stacks", { summary: "Show where a live job's ranks are", load: () => import("./commands/stacks.js") }],
  ["status", { summary: "Show how a run is doing", load: () => import("./commands/status.js") }],
  ["report", { summary: "Write a run as one HTML page", load: () => import("./commands/report.js") }],
  [
    "checkpoints",
    { summary: "List a run's checkpoints, or rebuild their index", load: () => import("./commands/checkpoints.js") }
  ],
  ["chaos", { summary: "Rehearse a job's failures with seeded faults", load: () => import("./commands/chaos.js") }],
  ["rank-table", { summary: "Check or fit an Ascend rank table", load: () => import("./commands/rankTable.js") }],
  ["doctor", { summary: "Say what a job would find here, and what to fix", load: () => import("./commands/doctor.js") }]
])
