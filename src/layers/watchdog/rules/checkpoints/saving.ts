import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import { CheckpointWriteError } from "../../../../errors/checkpoint.js"
import { CollectiveMismatchError } from "../../../../errors/collective.js"
import { formatRanks, ranksThat } from "../../../../errors/format.js"
import type { Outcome } from "../../../../services/Attempt.js"
import type { SupervisorMessage } from "../../../../services/Protocol.js"
import type { BeginSave } from "../../../../services/protocol/checkpoint.js"
import type { Metrics } from "../../../../services/protocol/lifecycle.js"
import type { Writer } from "../../../checkpoint-store/writer.js"
import type { RankState } from "../../engine/ranks.js"
import type { Rule } from "../../engine/rule.js"
import { deserted, groupChanged } from "../blame/evidence.js"
import { minorityOf } from "../collectives/calls.js"
import { backgroundOrEnd, type Folder } from "./folder.js"
import { loneWriterHint, watchLateWriters } from "./lateWriters.js"

/**
 * When a writer fails, the others are told only once it is seen to carry on, or after this long. If it is dying, its
 * own error is the cause, and theirs must not be reported first.
 */
const carryOnMillis = 3000

/** Two steps that differ do not show which is the odd one, so writers that are about to arrive get this long. */
const mismatchMillis = 250

/** The nth save of one set of writers. */
interface Save {
  readonly key: string
  readonly number: number
  readonly step: number
  readonly writers: ReadonlyArray<number>
  readonly beganAt: number
  readonly arrivals: Map<number, typeof BeginSave.Type>
  /** The writers that have yet to end, or after that to sync. */
  readonly busy: Set<number>
  /** The writers that have ended, and wait for the result. */
  readonly waiting: Set<number>
  staged?: { readonly writer: Writer; readonly path: string }
  synced?: true
  mismatched?: true
  error?: CheckpointWriteError
}

/**
 * Brings the writers of each save together, and commits it when all have finished. A save does not outlast
 * its attempt, so a writer that does is told through `cutShort`.
 */
export const saving = (
  folder: Folder,
  cutShort: WeakMap<RankState, CheckpointWriteError>
): Rule & Required<Pick<Rule, "conclude">> => {
  const { watch } = folder
  const everyone = watch.ranks.map(({ rank }) => rank)
  const saves = new Map<string, Save>()
  const begun = new Map<string, number>()
  const byRequest = new Map<string, Save>()
  const finished = new Set<RankState>()
  /** Failed saves whose other writers have not been told, and the writer that failed. */
  const untold = new Map<Save, number>()
  const releasedAt = new Map<number, number>()

  const operationOf = (save: Save) => `the checkpoint of step ${save.step}`

  const tell = (save: Save, ranks: Iterable<number>, message: (id: number, rank: number) => SupervisorMessage) =>
    Effect.forEach([...ranks], (rank) => watch.send([rank], message(save.arrivals.get(rank)?.id ?? 0, rank)), {
      discard: true
    })

  const release = (save: Save, message: (id: number) => SupervisorMessage) => {
    const ranks = [...save.waiting]
    save.waiting.clear()
    watch.cancel(save.key)
    for (const rank of ranks) releasedAt.set(rank, watch.now())
    return tell(save, ranks, message)
  }

  const forget = (save: Save) => {
    if (saves.delete(save.key)) folder.openSaves--
    for (const [rank, { id }] of save.arrivals) byRequest.delete(`${rank} ${id}`)
  }

  const markFailed = (save: Save, ranks: ReadonlyArray<number>, reason: string) => {
    save.error ??= new CheckpointWriteError({ ranks, step: save.step, reason })
    folder.lastFailure = save.error
  }

  /** Tells the waiting writers. If none is still writing, the save's folder is deleted first, since the disk may be full. */
  const reportFailure = (save: Save): Effect.Effect<void> => {
    const { error, staged } = save
    if (error === undefined) return Effect.void
    const refuse = Effect.suspend(() =>
      untold.has(save) ? Effect.void : release(save, (id) => ({ _tag: "SaveFailed", id, error }))
    )
    if (save.busy.size > 0 || !saves.has(save.key)) return refuse
    forget(save)
    return staged === undefined
      ? refuse
      : watch.background(watch.holdingUp(folder.exclusive(staged.writer.discard(staged.path))), () => refuse)
  }

  const carriedOn = (rank: number) =>
    untold.size === 0
      ? Effect.void
      : Effect.forEach(
          [...untold].filter(([, failed]) => failed === rank),
          ([save]) => Effect.suspend(() => (untold.delete(save) ? reportFailure(save) : Effect.void)),
          { discard: true }
        )

  /** Where writers give the same metric, the lowest rank's value stands, unless another's is not finite. */
  const metricsOf = (save: Save): Metrics => {
    const all = save.writers.toReversed().flatMap((rank) => Object.entries(save.arrivals.get(rank)?.metrics ?? {}))
    return Object.fromEntries([...all, ...all.filter(([, value]) => !Number.isFinite(value))])
  }

  const commit = (save: Save, { path, writer }: NonNullable<Save["staged"]>) => {
    const { beganAt, step } = save
    const snapshot = [...save.arrivals.values()].every((request) => request.snapshot) || undefined
    // Not in the continuation: the commit stands even if the attempt has failed meanwhile.
    const stored = folder.committing(step)(
      folder.commit(writer, path, { step, metrics: metricsOf(save), snapshot }, beganAt)
    )
    return watch.background(watch.holdingUp(Effect.either(stored)), (result) => {
      if (Either.isLeft(result)) {
        markFailed(save, [], result.left.message)
        return reportFailure(save)
      }
      forget(save)
      for (const rank of save.writers) folder.committers.add(rank)
      const checkpoint = folder.infoOf(result.right.entry)
      return Effect.zipRight(
        release(save, (id) => ({ _tag: "SaveCommitted", id, checkpoint })),
        watch.background(folder.exclusive(result.right.purge), () => Effect.void)
      )
    })
  }

  /** One writer for each other node. */
  const syncersOf = (save: Save) =>
    watch.attempt.nodes.flatMap(({ firstRank, size }, node) => {
      const writer = save.writers.find((rank) => rank >= firstRank && rank < firstRank + size)
      return node === watch.attempt.nodeRank || writer === undefined ? [] : [writer]
    })

  const watchWriters = (save: Save) =>
    watchLateWriters(watch, {
      key: save.key,
      operation: operationOf(save),
      hintFor: loneWriterHint,
      writers: () => ({
        missing: [...save.busy],
        absent: [...save.busy].filter((rank) => !save.arrivals.has(rank)),
        waiting: save.writers.filter((rank) => save.waiting.has(rank) && !save.busy.has(rank))
      })
    })

  const advance = (save: Save): Effect.Effect<void> => {
    if (save.error !== undefined) return reportFailure(save)
    if (save.busy.size > 0 || save.staged === undefined) return Effect.void
    const syncers = save.synced ? [] : syncersOf(save)
    save.synced = true
    for (const rank of syncers) save.busy.add(rank)
    if (syncers.length > 0) return tell(save, syncers, (id) => ({ _tag: "SyncSave", id }))
    watch.cancel(save.key)
    return commit(save, save.staged)
  }

  const failIfDeserted = (save: Save) => {
    const gone = save.error === undefined ? [...finished].find(({ rank }) => save.busy.has(rank)) : undefined
    if (gone === undefined) return Effect.void
    const others = [...save.arrivals.keys()].filter((rank) => rank !== gone.rank)
    const hint =
      others.length === 0
        ? `it left in the middle of ${operationOf(save)}`
        : `${ranksThat(others, "is", "are")} waiting in ${operationOf(save)}; for fewer writers, pass their ranks`
    return watch.fail(deserted(gone, hint))
  }

  const finish = (rank: RankState) => {
    finished.add(rank)
    return Effect.zipRight(carriedOn(rank.rank), Effect.forEach([...saves.values()], failIfDeserted, { discard: true }))
  }

  const failMismatched = (save: Save) => {
    const fail = Effect.suspend(() => {
      const operations = [...save.arrivals]
        .map(([rank, { step }]) => ({ rank, operation: `checkpoint(${step})` }))
        .sort((a, b) => a.rank - b.rank)
      return watch.fail(new CollectiveMismatchError({ ranks: minorityOf(operations), round: save.number, operations }))
    })
    save.mismatched = true
    if (save.arrivals.size === save.writers.length) return fail
    return Effect.sync(() => watch.alarm(`${save.key} mismatch`, watch.now() + mismatchMillis, fail))
  }

  /** Lets writers in, or turns them away if the folder could not be made. */
  const admit = (save: Save, ranks: ReadonlyArray<number>) => {
    const { staged } = save
    if (staged !== undefined) {
      return tell(save, ranks, (id, r) => ({
        _tag: "SaveOpened",
        id,
        path: staged.path,
        witness: folder.witnessFor(r)
      }))
    }
    if (save.error === undefined) return Effect.void
    for (const rank of ranks) if (save.busy.delete(rank)) save.waiting.add(rank)
    return reportFailure(save)
  }

  const stage = (save: Save) =>
    backgroundOrEnd(
      folder,
      folder.writer.pipe(
        Effect.flatMap((writer) => Effect.map(writer.stage, (path) => Either.right({ writer, path }))),
        Effect.catchTag("StorageError", (error) => Effect.succeed(Either.left(error.message)))
      ),
      (result) => {
        if (result._tag === "Right") save.staged = result.right
        else markFailed(save, [], result.left)
        return admit(save, [...save.arrivals.keys()])
      }
    )

  const begin = Effect.fnUntraced(function* (request: typeof BeginSave.Type, rank: number) {
    const { id, step } = request
    const writers = request.writers === undefined ? everyone : [...new Set(request.writers)].sort((a, b) => a - b)
    if (request.writers !== undefined && (!writers.includes(rank) || writers.some((r) => r >= everyone.length))) {
      const reason = `its writers, ${formatRanks(writers)}, must include rank ${rank} and be among ${formatRanks(everyone)}`
      const error = new CheckpointWriteError({ ranks: [rank], step, reason })
      return yield* watch.send([rank], { _tag: "SaveFailed", id, error })
    }
    const team = writers.length === everyone.length ? "all" : writers.join()
    const number = (begun.get(`${rank} ${team}`) ?? 0) + 1
    begun.set(`${rank} ${team}`, number)
    const key = `save ${number} of ${team}`
    const known = saves.get(key)
    const save: Save = known ?? {
      ...{ key, number, step, writers, beganAt: watch.now() },
      ...{ arrivals: new Map(), busy: new Set(writers), waiting: new Set() }
    }
    save.arrivals.set(rank, request)
    byRequest.set(`${rank} ${id}`, save)
    if (save.mismatched || step !== save.step) return yield* failMismatched(save)
    if (known !== undefined) return yield* admit(save, [rank])
    saves.set(key, save)
    folder.openSaves++
    yield* failIfDeserted(save)
    yield* stage(save)
  })

  /** A Python rank that lets the error escape reports it as an exception of its own. */
  const conclude = (outcome: Outcome): Outcome => {
    const error = folder.lastFailure
    if (error === undefined || outcome._tag !== "Failed") return outcome
    const raised = outcome.error
    if (raised._tag !== "UserExceptionWithTraceback" || !raised.summary.endsWith(error.message)) return outcome
    const casualties = everyone.filter(
      (rank) => (outcome.casualties.includes(rank) || raised.ranks.includes(rank)) && !error.ranks.includes(rank)
    )
    return { ...outcome, error, casualties }
  }

  const cutSavesShort = () =>
    Effect.forEach(
      saves.values(),
      (save) => {
        const error = new CheckpointWriteError({ ranks: [], step: save.step, reason: groupChanged })
        for (const rank of watch.ranks) if (save.arrivals.has(rank.rank)) cutShort.set(rank, error)
        return tell(save, save.arrivals.keys(), (id) => ({ _tag: "SaveFailed", id, error }))
      },
      { discard: true }
    )

  return {
    said: {
      BeginSave: (request, { rank }) => Effect.zipRight(carriedOn(rank), begin(request, rank)),
      EndSave: ({ id }, from) => {
        const { rank } = from
        const save = byRequest.get(`${rank} ${id}`)
        const error = save === undefined ? cutShort.get(from) : undefined
        if (error !== undefined) return watch.send([rank], { _tag: "SaveFailed", id, error })
        if (save === undefined || !save.busy.delete(rank)) return Effect.void
        if (save.waiting.size === 0 && save.error === undefined) watchWriters(save)
        save.waiting.add(rank)
        return advance(save)
      },
      AbandonSave: ({ id, reason }, { rank }) => {
        const save = byRequest.get(`${rank} ${id}`)
        if (save === undefined) return Effect.void
        save.waiting.delete(rank)
        // After its end, a writer can only give up waiting: its files are whole.
        if (!save.busy.delete(rank)) return Effect.void
        if (save.error === undefined) {
          untold.set(save, rank)
          watch.cancel(save.key)
          watch.alarm(
            `save abandoned by ${rank}`,
            watch.now() + carryOnMillis,
            Effect.suspend(() => carriedOn(rank))
          )
        }
        markFailed(save, [rank], `rank ${rank} failed with ${reason}`)
        return reportFailure(save)
      },
      Report: (_, { rank }) => carriedOn(rank),
      Join: (_, { rank }) => carriedOn(rank),
      Done: (_, from) => finish(from)
    },
    on: {
      Exited: ({ code, rank }) => (code === 0 && watch.ranks[rank] ? finish(watch.ranks[rank]) : Effect.void)
    },
    served: () =>
      [...saves.values()].map((save) => ({
        operation: operationOf(save),
        waiting: [...save.waiting].filter((rank) => !save.busy.has(rank)),
        missing: [...save.busy],
        hint: loneWriterHint([...save.arrivals.keys()])
      })),
    progressAt: ({ rank }) =>
      [...saves.values()].some((save) => save.waiting.has(rank)) ? watch.now() : (releasedAt.get(rank) ?? 0),
    conclude: (outcome) => Effect.as(watch.oneForOne ? cutSavesShort() : Effect.void, conclude(outcome))
  }
}
