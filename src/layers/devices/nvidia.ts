import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import { formatDuration } from "../../errors/format.js"
import { type ExecResult, exec } from "../platform/exec.js"

const fields = ["index", "uuid", "pstate", "ecc.errors.uncorrected.volatile.total"]

/** The documented return codes that mean a broken GPU. Others, such as 9 for no driver, prove nothing of the job. */
const brokenCodes: ReadonlySet<ExecResult["status"]> = new Set([8, 10, 15])

const lostText = /GPU is lost|GPU requires reset|fallen off the bus/i
const brokenText = new RegExp(`${lostText.source}|Unable to determine the device handle`, "i")

export interface GpuReport {
  /** How many GPUs CUDA will see. Undefined where that cannot be told. */
  readonly visible: number | undefined
  /** The proof that a visible GPU is broken. */
  readonly failure: string | undefined
  readonly warnings: ReadonlyArray<string>
}

/** The entries of `CUDA_VISIBLE_DEVICES`. CUDA stops at the first that is not valid. */
export const visibleEntries = (variable: string | undefined): ReadonlyArray<string> | undefined => {
  const entries = variable?.split(",").map((entry) => entry.trim())
  const end = entries?.findIndex((entry) => !/^(\d+|GPU-.+|MIG-.+)$/.test(entry)) ?? -1
  return end < 0 ? entries : entries?.slice(0, end)
}

const readRow = (line: string) => {
  const [index = "", uuid = "", , ecc = "", ...rest] = line.split(",").map((cell) => cell.trim())
  return /^\d+$/.test(index) && ecc !== "" && rest.length === 0 ? [{ index, uuid, line, errors: Number(ecc) }] : []
}

/** Reads the answer to the query. Whatever is not understood is a warning. */
export const readGpus = ({ output, status }: ExecResult, entries: ReadonlyArray<string> | undefined): GpuReport => {
  const lines = output.split(/\r?\n/).filter((line) => line.trim() !== "")
  const rows = lines.flatMap(readRow)
  const named = entries?.map((entry) => rows.find(({ index, uuid }) => index === entry || uuid.startsWith(entry)))
  const visible = named?.flatMap((row) => row ?? []) ?? rows
  const allAnswered = named?.every((row) => row !== undefined) ?? false
  // With one GPU gone, nvidia-smi may print only that it has no handle, which says nothing of the job's own GPUs.
  const proof = rows.length === 0 ? lostText : brokenText
  const unreachable = brokenCodes.has(status) || lines.some((line) => readRow(line).length === 0 && proof.test(line))
  if (visible.some(({ line }) => brokenText.test(line)) || (unreachable && !allAnswered)) {
    return { visible: undefined, failure: output || `exit code ${status}`, warnings: [] }
  }
  const understood = status === 0 && rows.length > 0 && rows.length === lines.length
  // A MIG instance has no row of its own.
  const countable = understood && !entries?.some((entry) => entry.startsWith("MIG-"))
  const firstUnknown = named?.indexOf(undefined) ?? -1
  const odd = lines.find((line) => readRow(line).length === 0)?.slice(0, 200) ?? "no output"
  return {
    visible: countable ? (firstUnknown < 0 ? visible.length : firstUnknown) : undefined,
    failure: undefined,
    warnings: [
      ...(understood ? [] : [`the answer of nvidia-smi (exit status ${status}) was not fully understood: ${odd}`]),
      ...visible
        .filter(({ errors }) => errors > 0)
        .map(({ errors, index }) => `GPU ${index} has had ${errors} uncorrected memory errors since its last reset`)
    ]
  }
}

const patience = Duration.seconds(30)

export const queryGpus = (nvidiaSmi: string, timeout: Duration.DurationInput = patience): Effect.Effect<GpuReport> => {
  const limit = Duration.min(timeout, patience)
  return Effect.map(
    exec([nvidiaSmi, `--query-gpu=${fields.join()}`, "--format=csv,noheader,nounits"], { timeout: limit }),
    (answer) =>
      answer.status === undefined
        ? {
            visible: undefined,
            failure: undefined,
            warnings: [`nvidia-smi gave no answer in ${formatDuration(limit)}`]
          }
        : readGpus(answer, visibleEntries(process.env.CUDA_VISIBLE_DEVICES))
  )
}
