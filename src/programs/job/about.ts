/** What a run records of how it was started. */
import { hostname } from "node:os"
import type { Program } from "../../layers/worker-group/spec/options.js"
import { clip } from "../views/terminal.js"
import type { Environment } from "./executables.js"

const secretName = /key|token|secret|pass|pwd|pw$|auth|cred|cookie|hook|pin$|otp|code|salt|private/i

/** Options whose values are names that people choose among. */
const plainName =
  /(model|dataset|config|task|optimizer|scheduler|precision|dtype|backend|strategy|mode|name|name.or.path|dir)$/i

const number = /^-?(\d{1,7}(\.\d{1,9})?(e[+-]?\d{1,2})?|true|false)$/i
const generated = /[a-z\d]{20}|[a-f\d]{8}(-[a-f\d]{4}){3}/i
const file = /^[\w./-]{1,100}\.(py|sh|[cm]?[jt]s|ya?ml|jsonl?|toml|csv|txt|pt|ckpt|safetensors)$/
const word = /^[\w./-]{1,60}$/
const flag = /^(--[a-z][\w.-]{0,39}|-[a-z])$/i

/** The name that an argument gives to the next. A secret's need not be a flag, as in `--opts DB.PASSWORD 123456`. */
const nameIn = (arg: string) => (flag.test(arg) || (secretName.test(arg) && !arg.includes("=")) ? arg : "")

/** No pattern finds every secret, so a value is kept only if it is known to be harmless. */
const shown = (value: string, name: string) => {
  const isNumbers = value.split(",").every((part) => number.test(part))
  const isName = (file.test(value) || (plainName.test(name) && word.test(value))) && !generated.test(value)
  return !secretName.test(name) && (isNumbers || isName) ? value : "…"
}

/** The program and its arguments, with `…` for each value that could be a secret. */
export const describeCommand = (program: Program, args: ReadonlyArray<string> = []): string => {
  const head =
    program._tag === "Python"
      ? `${program.mode === "module" ? "-m " : ""}${program.target}`
      : program._tag === "Node"
        ? program.file
        : program.command
  const rest = args.map((arg, n) => {
    const before = nameIn(args[n - 1] ?? "")
    const [, name, value] = /^((?:--|\+{0,2})[a-z][\w.-]{0,39})=(.+)$/is.exec(arg) ?? []
    if (secretName.test(before) && !arg.startsWith("--")) return "…"
    // Base64 ends in `=`, and would pass for a name.
    if (name !== undefined && value !== undefined && value !== "=") return `${name}=${shown(value, name)}`
    return flag.test(arg) ? arg : shown(arg, before === "-p" ? "password" : before)
  })
  return clip([head, ...rest].join(" "), 1000)
}

/** The id that Slurm's commands take. A task of an array may have the whole array's number. */
export const slurmJobId = (env: Environment): string | undefined => {
  const id = env.SLURM_ARRAY_JOB_ID ? `${env.SLURM_ARRAY_JOB_ID}_${env.SLURM_ARRAY_TASK_ID}` : env.SLURM_JOB_ID
  return id !== undefined && /^\d+(_\d+)?$/.test(id) ? id : undefined
}

export const schedulerIdOf = (env: Environment): string | undefined =>
  slurmJobId(env) ?? (env.KUBERNETES_SERVICE_HOST ? hostname() : undefined)
