import * as Effect from "effect/Effect"
import type { ProgressRow } from "../../../services/Journal.js"
import { worldGroup } from "../../../services/protocol/collective.js"
import type { RankState } from "../engine/ranks.js"
import { withMemory } from "../engine/rule.js"

const maxRows = 64
/** A snapshot comes at most this often, and a long one more rarely, so that they take under 400 bytes a second. */
const minIntervalMillis = 2000
const millisPerRow = 250
/** Ranks that are at the same place, and got there within this time of each other, share a row. */
const togetherMillis = 1500

/** PyTorch's name for the group of all ranks. */
const torchWorld = "0"

const lower = (a: number | undefined, b: number | undefined) =>
  a === undefined || b === undefined ? undefined : Math.min(a, b)

const alike = (a: ProgressRow, b: ProgressRow) =>
  a.state === b.state &&
  a.step === b.step &&
  a.collective === b.collective &&
  a.operation === b.operation &&
  Math.abs((a.age ?? Infinity) - (b.age ?? Infinity) || 0) < togetherMillis

const merge = (a: ProgressRow, b: ProgressRow): ProgressRow => ({
  first: a.first,
  last: b.last,
  state: a.state === b.state ? a.state : "running",
  step: lower(a.step, b.step),
  collective: lower(a.collective, b.collective),
  operation: a.collective === b.collective && a.operation === b.operation ? a.operation : undefined,
  age: a.age === undefined || b.age === undefined ? undefined : Math.max(a.age, b.age),
  mixed: a.mixed || b.mixed || !alike(a, b) || undefined
})

const mergeWhere = (rows: ReadonlyArray<ProgressRow>, fits: (a: ProgressRow, b: ProgressRow) => boolean) => {
  const merged: Array<ProgressRow> = []
  for (const row of rows) {
    const previous = merged.at(-1)
    if (previous !== undefined && fits(previous, row)) merged[merged.length - 1] = merge(previous, row)
    else merged.push(row)
  }
  return merged
}

/**
 * Folds neighbouring rows into at most `limit`. Those that stand out stay apart: ranks that have exited, then those
 * furthest behind, then those that have stood still the longest.
 */
export const foldRows = (rows: ReadonlyArray<ProgressRow>, limit: number): ReadonlyArray<ProgressRow> => {
  const exact = mergeWhere(rows, alike)
  if (exact.length <= limit) return exact
  const byConcern = exact.toSorted(
    (a, b) =>
      Number(b.state === "exited") - Number(a.state === "exited") ||
      (a.collective ?? 0) - (b.collective ?? 0) ||
      (a.step ?? 0) - (b.step ?? 0) ||
      (b.age ?? 0) - (a.age ?? 0)
  )
  const apart = new Set(byConcern.slice(0, Math.floor((limit - 1) / 2)))
  return mergeWhere(exact, (a, b) => !apart.has(a) && !apart.has(b))
}

const stateOf = ({ done, exit, sections }: RankState, waiting: boolean | undefined): ProgressRow["state"] => {
  if (exit !== undefined) return exit.code === 0 ? "finished" : "exited"
  return done ? "finished" : sections > 0 ? "section" : waiting ? "waiting" : "running"
}

interface Row {
  step?: number | undefined
  collective?: number | undefined
  operation?: string | undefined
  movedAt?: number
  /** It has been blocked in one of PyTorch's operations for a while. */
  waiting?: boolean
}

/** Records where the ranks are, for those who look at the run from outside. A job that stands still records nothing. */
export const progressRows = withMemory<Row>((watch, rowOf) => {
  const where = watch.ranks.map((rank) => {
    const row = rowOf.get(rank) ?? { waiting: false }
    rowOf.set(rank, row)
    return row
  })
  let pending = false
  let dueAt = 0

  const snapshot = Effect.suspend(() => {
    const now = watch.now()
    const rows = watch.ranks.map((state): ProgressRow => {
      const { movedAt, waiting, ...row } = where[state.rank] ?? {}
      const age = movedAt === undefined ? undefined : Math.round(now - movedAt)
      return { first: state.rank, last: state.rank, state: stateOf(state, waiting), ...row, age }
    })
    const ranks = foldRows(rows, maxRows)
    pending = false
    dueAt = now + Math.max(minIntervalMillis, ranks.length * millisPerRow)
    return watch.record({ _tag: "Progress", attempt: watch.attempt.number, ranks })
  })

  /** Fibers get no timer, which would keep a test's clock busy: their snapshot is taken at a later message. */
  const changed = (from: RankState | undefined) => {
    const timed = from?.started?.pid !== undefined
    if (timed && !pending) watch.alarm("progress rows", Math.max(dueAt, watch.now() + togetherMillis / 3), snapshot)
    pending = true
    return !timed && watch.now() >= Math.max(dueAt, minIntervalMillis) ? snapshot : Effect.void
  }

  const moved = (from: RankState, to: Row) => {
    Object.assign(where[from.rank] ?? {}, to, { movedAt: watch.now() })
    return changed(from)
  }

  /** How many of PyTorch's operations each rank had entered when its row last moved. */
  const shown = watch.ranks.map(() => 0)

  // A new attempt's rows begin empty, and ranks that run on may have nothing to say for long.
  if (watch.oneForOne?.before) watch.alarm("progress rows", watch.now(), snapshot)

  return {
    said: {
      Report: ({ step }, from) => moved(from, step === undefined ? {} : { step }),
      Join: ({ group, operation, round }, from) =>
        // A rank that PyTorch's collectives also move is shown by those, which are its real work.
        moved(from, group === worldGroup && !shown[from.rank] ? { collective: round, operation: operation._tag } : {}),
      Position: ({ groups, still, waits = [] }, from) => {
        const row = where[from.rank] ?? {}
        const total = from.position?.operations ?? 0
        const operation = waits[0]?.operation
        const entered = total !== shown[from.rank] && total > 0
        if (!entered && row.waiting === (operation !== undefined)) return Effect.void
        row.waiting = operation !== undefined
        if (entered || row.waiting) row.operation = operation
        if (entered) {
          shown[from.rank] = total
          row.collective = groups.find(({ group }) => group === torchWorld)?.count ?? row.collective
          row.movedAt = Math.max(row.movedAt ?? 0, watch.now() - still)
        }
        return changed(from)
      },
      EnterSection: (_, from) => changed(from),
      LeaveSection: (_, from) => changed(from),
      Done: (_, from) => changed(from)
    },
    on: { Exited: ({ rank }) => changed(watch.ranks[rank]) },
    conclude: (outcome) => Effect.as(snapshot, outcome)
  }
})
