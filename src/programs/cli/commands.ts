import type * as Effect from "effect/Effect"
import type { CommandError } from "./exit.js"

/** A command, given the arguments after its name. */
export type Main = (args: ReadonlyArray<string>) => Effect.Effect<void, CommandError>

/** Each command's name, and its line in the help. */
export const commands = {
  run: "Supervise a job; the word may be left out",
  wrap: "Run a tool that calls torchrun, with Regroup in torchrun's place",
  demo: "Watch a job survive a crash and a hang",
  stacks: "Show where a live job's ranks are",
  status: "Show how a run is doing",
  runs: "List the runs in a folder",
  logs: "Show or follow the ranks' output",
  report: "Write a run as one HTML page",
  checkpoints: "List a run's checkpoints, or rebuild their index",
  chaos: "Rehearse a job's failures with seeded faults",
  "rank-table": "Check or fit an Ascend rank table",
  doctor: "Say what a job would find here, and what to fix"
}

export type CommandName = keyof typeof commands

export const isCommandName = (word: string): word is CommandName => Object.hasOwn(commands, word)
