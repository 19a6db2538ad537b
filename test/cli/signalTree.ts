import { signal } from "../../src/layers/platform/signals.js"
import { descendantsOf } from "../support/descendants.js"

/** Signals a process and all below it, children first, as Slurm's `proctrack/linuxproc` does. */
export const signalTree = (root: number, name: NodeJS.Signals): void => {
  for (const pid of [root, ...descendantsOf(root)].reverse()) signal(pid, name)
}
