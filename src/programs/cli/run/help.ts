import { flagName } from "../../../errors/settings.js"
import { helpRow } from "../../views/terminal.js"
import { commands } from "../commands.js"
import { type Described, regroupFlags, shortFlags, torchrunFlags } from "./flags.js"

const rows = (flags: Record<string, Described>) =>
  Object.entries(flags).map(([key, { help, takes }]) => {
    const short = [...shortFlags].flatMap(([letter, target]) => (target === key ? [`${letter}, `] : []))
    return helpRow(`${short.join("")}${flagName(key)} ${takes ?? ""}`, help)
  })

/** One line a flag: the layout of @effect/cli would take ten screens for these. */
export const help = (): string =>
  [
    "Regroup runs a group of workers. When one crashes or hangs, it says which and why, stops the rest and restarts them.",
    "",
    "Usage: regroup [run] [options] PROGRAM [ARGS...]",
    "       regroup COMMAND [--help]",
    "",
    "Commands:",
    ...Object.entries(commands).map(([name, summary]) => helpRow(name, summary)),
    "",
    "torchrun's options (also with underscores, as a unique prefix, or as PET_<NAME>):",
    ...rows(torchrunFlags),
    "",
    "Regroup's options (also as REGROUP_<NAME>):",
    ...rows(regroupFlags),
    helpRow("-h, --help", "Show this help"),
    helpRow("--version", "Show the version"),
    "",
    'A TIME is seconds, or 500ms, 10m, 2h or "90 seconds"; off or -1 disables it.',
    "Exit status: 0 success, 1 the job failed, 2 bad usage or input, 128 + N stopped by signal N."
  ].join("\n")
