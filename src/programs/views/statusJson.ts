import * as Record from "effect/Record"
import { goodputRatio, rankHoursLost } from "../../layers/journal/goodput.js"
import type { RunResult } from "../../layers/journal/result.js"
import { hostOf } from "../../services/Attempt.js"
import type { ProgressRow } from "../../services/Journal.js"
import type { Run } from "./run.js"

/** `result.json` with the live fields added. Times are in ISO 8601. */
export interface JobStatus extends RunResult {
  /** `stepsLost` is null until a later attempt has gone on, and where the workers do not say from which step. */
  readonly attempts: ReadonlyArray<RunResult["attempts"][number] & { readonly stepsLost: number | null }>
  readonly supervisor: Run["supervisor"]
  readonly activity: NonNullable<Run["activity"]> | null
  readonly lastEventAt: string | null
  readonly ranks: ReadonlyArray<{
    readonly rank: number
    readonly host: string
    /** Of its latest process. A fiber has none. */
    readonly pid: number | null
    readonly state: ProgressRow["state"]
    readonly step: number | null
    readonly collective: number | null
    readonly operation: string | null
    readonly ageSeconds: number | null
    readonly approximate: boolean
    /** Of its largest process, at the last reading. */
    readonly memoryBytes: number | null
  }>
  /** A value that is not finite is text. */
  readonly metrics: ReadonlyArray<{
    readonly name: string
    readonly value: number | string
    readonly step: number | null
  }>
  readonly checkpoint: { readonly step: number; readonly path: string; readonly at: string } | null
  readonly stragglers: ReadonlyArray<{ readonly rank: number; readonly share: number; readonly host: string }>
  readonly warnings: ReadonlyArray<{
    readonly at: string
    readonly topic: string
    readonly message: string
    readonly ranks: ReadonlyArray<number>
  }>
  readonly goodput: {
    /** From 0 to 1, or null if the workers never said what they were doing. */
    readonly ratio: number | null
    readonly wallSeconds: number
    readonly seconds: Run["goodput"]["parts"]
    readonly redoingKnown: boolean
    /** The part of `seconds.training` that is lost to having had fewer ranks than the most. */
    readonly shortfallSeconds: number
    readonly rankHoursLost: number
  }
}

const iso = (at: number) => new Date(at).toISOString()
const seconds = (millis: number) => Math.round(millis) / 1000

/** More ranks than any job has: a journal that claims them is damaged. */
const maxRanks = 1_000_000

/** A row for each rank of the latest attempt. Ages count up to now in a live attempt, else to its last `Progress`. */
export const rankRows = ({ now, progress, result, started, supervisor }: Run): ReadonlyArray<ProgressRow> => {
  const live = supervisor === "alive" && result.attempts.at(-1)?.outcome === null
  const since = live && progress !== undefined ? Math.max(0, now - progress.at) : 0
  return Array.from({ length: Math.min(maxRanks, started?.worldSize ?? 0) }, (_, rank) => {
    const row = progress?.ranks.find(({ first, last }) => first <= rank && rank <= last)
    return {
      state: "running",
      ...row,
      first: rank,
      last: rank,
      age: row?.age === undefined ? undefined : row.age + since
    }
  })
}

export const goodputJson = (goodput: Run["goodput"]): JobStatus["goodput"] => ({
  ratio: goodputRatio(goodput) ?? null,
  wallSeconds: seconds(goodput.wall),
  seconds: Record.map(goodput.parts, seconds),
  redoingKnown: goodput.redoingKnown,
  shortfallSeconds: seconds(goodput.shortfall),
  rankHoursLost: rankHoursLost(goodput)
})

export const statusJson = (run: Run): JobStatus => {
  const { checkpoint, goodput, started } = run
  const host = (rank: number) => hostOf({ nodes: started?.nodes ?? [] }, rank)
  return {
    ...run.result,
    attempts: run.result.attempts.map((each) => ({ ...each, stepsLost: run.stepsLost.get(each.attempt) ?? null })),
    supervisor: run.supervisor,
    activity: run.activity ?? null,
    lastEventAt: run.lastEventAt === 0 ? null : iso(run.lastEventAt),
    ranks: rankRows(run).map((row) => ({
      rank: row.first,
      host: host(row.first),
      pid: run.pids.get(row.first) ?? null,
      state: row.state,
      step: row.step ?? null,
      collective: row.collective ?? null,
      operation: row.operation ?? null,
      ageSeconds: row.age === undefined ? null : seconds(row.age),
      approximate: row.mixed === true,
      memoryBytes: (run.memory?.megabytes[row.first] ?? 0) * 1e6 || null
    })),
    // JSON has no NaN or infinity.
    metrics: [...run.metrics].map(([name, { step, value }]) => ({
      name,
      value: Number.isFinite(value) ? value : `${value}`,
      step: step ?? null
    })),
    checkpoint: checkpoint ? { step: checkpoint.step, path: checkpoint.path, at: iso(checkpoint.at) } : null,
    stragglers: (run.stragglers?.stragglers ?? []).map((straggler) => ({ ...straggler, host: host(straggler.rank) })),
    warnings: [
      ...[...run.warnings.values()].map(({ at, message, ranks = [], topic }) => ({
        at: iso(at),
        topic,
        message,
        ranks
      })),
      ...(run.damage === undefined ? [] : [{ at: iso(run.now), topic: "journal", message: run.damage, ranks: [] }])
    ],
    goodput: goodputJson(goodput)
  }
}
