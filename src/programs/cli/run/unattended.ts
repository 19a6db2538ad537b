import * as Duration from "effect/Duration"
import type { JobSettings } from "../../../services/Settings.js"
import { slurmJobId } from "../../job/about.js"
import type { Environment } from "../../job/executables.js"
import type { Flags } from "./flags.js"
import { isBehindShell } from "./slurm.js"

/** Set-ups that run well by day, and waste the night. Each is said at the start, while someone is still looking. */
export const unattendedWarnings = (flags: Flags, settings: JobSettings, env: Environment): ReadonlyArray<string> => {
  const passedOn = flags.signalsToHandle.find((name) => /^SIGUSR/.test(name) && !flags.stopOn.includes(name))
  const stopsEarly = flags.stopOn.length > 0 || Duration.isFinite(flags.stopBefore)
  return [
    passedOn &&
      `${passedOn} is passed on to the ranks, and ends any that does not handle it. To save and stop on it, give --stop-on ${passedOn}.`,
    flags.requeue && !stopsEarly && "--requeue has no effect without --stop-on or --stop-before.",
    flags.requeue && slurmJobId(env) === undefined && "--requeue has no effect: this is no Slurm job.",
    settings.onNan === "rollback" &&
      settings.restart === 0 &&
      "--on-nan rollback needs a restart to roll back with: give --max-restarts.",
    isBehindShell(env) &&
      "Slurm may signal only the shell that started Regroup, and the job would then be killed unsaved. Start it with exec or srun.",
    process.pid === 1 &&
      "Regroup is process 1, so nothing reaps the orphans of a killed worker. Give the container an init, as with docker run --init."
  ].filter((text) => typeof text === "string")
}
