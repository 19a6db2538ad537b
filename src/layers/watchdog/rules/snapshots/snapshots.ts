import * as Clock from "effect/Clock"
import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import * as Option from "effect/Option"
import * as Schedule from "effect/Schedule"
import * as Scope from "effect/Scope"
import { CheckpointReadError } from "../../../../errors/checkpoint.js"
import { CollectiveUsageError } from "../../../../errors/collective.js"
import type { Outcome } from "../../../../services/Attempt.js"
import type { BeginSteps, FindSnapshot, SnapshotTaken } from "../../../../services/protocol/snapshot.js"
import { type Holder, HolderError, idOf, SnapshotStore } from "../../../../services/SnapshotStore.js"
import { unusable } from "../../../checkpoint-store/catalog.js"
import { type RankState, rankNumbers } from "../../engine/ranks.js"
import type { JobRule, Rule, Watch } from "../../engine/rule.js"
import { deserted } from "../blame/evidence.js"
import type { Checkpointing } from "../checkpoints/checkpointing.js"
import { countsTowardRollback, withRollbackNote } from "../checkpoints/resuming.js"
import type { Context, History } from "./context.js"
import { makeHeld } from "./held.js"
import { type Meeting, makeMeetings } from "./meetings.js"
import { firstPace } from "./pacing.js"
import { findOrigin, type Origin } from "./restoring.js"
import { takeSnapshots } from "./taking.js"

/** By then, a node that is lost has ended the attempt. */
const reaching = Schedule.intersect(Schedule.spaced("1 second"), Schedule.recurs(2))

/** Workers choose the words of their warnings, and each is remembered. */
const maxWarnings = 64

const findHolders = ({ attempt }: Watch) =>
  Effect.flatMap(Effect.serviceOption(SnapshotStore), (store) =>
    Option.isSome(store)
      ? Effect.retry(store.value.holders(attempt), reaching)
      : new HolderError({ message: "the job was not given MemorySnapshotStore.layer" })
  )

const withOneForOne = (watch: Watch): Rule => ({
  said: {
    FindSnapshot: (_, { rank }) => {
      const reason = 'with recovery: "one-for-one", the ranks do not go back to a step together'
      return watch.fail(new CollectiveUsageError({ ranks: [rank], operation: "steps", reason }), { retry: "never" })
    }
  }
})

const inAttempt = Effect.fnUntraced(function* (
  watch: Watch,
  history: History,
  { folder, resumes }: Pick<Context, "folder" | "resumes">
): Effect.fn.Return<Rule, never, Scope.Scope> {
  const { nodes, number: attempt } = watch.attempt
  const scope = yield* Effect.scope
  const meetings = makeMeetings(watch)
  let holders: ReadonlyArray<Holder> = []
  let finding: Meeting<typeof FindSnapshot.Type> | undefined
  let beginning: Meeting<typeof BeginSteps.Type> | undefined
  let taking: { readonly serial: number; readonly meeting: Meeting<SnapshotTaken> } | undefined
  let origin: Origin | undefined
  let begun: { readonly at: number; readonly from: number | undefined } | undefined
  let isOver = false
  /** A framework with nothing left to train leaves its loop without beginning it. */
  const left = new Set<number>()

  const warn: Context["warn"] = (kind, message) =>
    Effect.suspend(() =>
      history.said.has(kind) ? Effect.void : watch.warn("snapshot", history.said.add(kind) && message)
    )

  const holderOf = (rank: number) => holders[nodes.findLastIndex(({ firstRank }) => firstRank <= rank)]

  const end = Effect.suspend(() => {
    isOver = true
    return meetings.answer(rankNumbers(watch.ranks), { _tag: "SnapshotsOver" })
  })

  const run = Effect.fnUntraced(function* (requests: ReadonlyArray<typeof FindSnapshot.Type>) {
    const reached = yield* watch.holdingUp(Effect.either(findHolders(watch)))
    holders = Either.getOrElse(reached, () => [])
    const context = { watch, folder, resumes, meetings, history, holders, warn }
    origin = yield* watch.holdingUp(findOrigin(context, requests))
    const { disk, found, memory } = origin
    beginning = yield* meetings.open<typeof BeginSteps.Type>("the first step")
    for (const { rank } of watch.ranks) {
      const witness = disk && folder.witnessFor(rank)
      yield* meetings.answer([rank], { _tag: "SnapshotFound", snapshot: found[rank] ?? null, witness })
    }
    // Nothing is let go before this: a node that has just been lost would make a snapshot seem to lack parts.
    const starts = yield* beginning.all
    if (starts === undefined) return left.size > 0 ? yield* end : undefined
    const start = starts.reduce((latest, { step }) => Math.max(latest, step), 0)
    const isUsed = start === found[0]?.step
    begun = { at: watch.now(), from: isUsed && memory ? start : undefined }
    folder.snapshots = { advanced: false }
    yield* resumes.adopt(isUsed ? disk : undefined)
    if (isUsed && memory) yield* watch.record({ _tag: "SnapshotResumed", attempt, step: start })

    const obstacle =
      Option.getOrUndefined(Either.getLeft(reached))?.message ??
      requests.find((request) => request.obstacle !== undefined)?.obstacle ??
      (history.ranOutOfMemory ? "a rank was killed for want of memory" : undefined)
    const held = yield* makeHeld(context, origin)
    const expect = (serial: number, next: Meeting<SnapshotTaken>) => {
      taking = { serial, meeting: next }
    }
    yield* takeSnapshots(context, { start, held, obstacle, expect })
    yield* Effect.ignore(held.tend(false))
    yield* end
  })

  const failIfDeserted = (rank: RankState | undefined) =>
    rank !== undefined && finding !== undefined && begun === undefined && !left.has(rank.rank)
      ? watch.fail(deserted(rank, "other ranks are waiting for it to begin its steps"))
      : Effect.void
  const leave = (rank: RankState | undefined) =>
    rank === undefined ? Effect.void : Effect.zipRight(failIfDeserted(rank), meetings.leave(rank.rank))

  const start = Effect.gen(function* () {
    finding = yield* meetings.open<typeof FindSnapshot.Type>("the start of the steps")
    yield* failIfDeserted(watch.ranks.find(({ done, exit }) => done || exit?.code === 0))
    const running = Effect.flatMap(finding.all, (requests) => (requests ? run(requests) : Effect.void))
    yield* watch.background(
      Effect.either(Scope.extend(running, scope)),
      Either.match({ onLeft: (error) => watch.fail(error, { retry: "never" }), onRight: () => Effect.void })
    )
    return finding
  })

  const arrive = <Message>(meeting: Meeting<Message> | undefined, rank: number, message: Message) => {
    meetings.block(rank)
    return meeting?.arrive(rank, message) ?? Effect.void
  }

  const conclude = (outcome: Outcome): Outcome => {
    if (outcome._tag !== "Failed") return outcome
    if (finding !== undefined && watch.ranks.some(({ exit }) => exit?.outOfMemory)) history.ranOutOfMemory = true
    if (begun !== undefined) history.lastUptime = watch.now() - begun.at
    // A snapshot that cannot even be loaded fails before any rank has begun.
    const step = begun === undefined ? origin?.memory?.header.step : begun.from
    if (step === undefined || folder.snapshots?.advanced || !countsTowardRollback(outcome)) return outcome
    const failures = (history.streak?.step === step ? history.streak.failures : 0) + 1
    history.streak = { step, failures }
    const isSilent = failures < 2 || folder.options.rollbackAfter !== undefined
    return isSilent ? outcome : withRollbackNote(outcome, failures, `the snapshot of step ${step}`)
  }

  return {
    said: {
      FindSnapshot: (request, { rank }) => {
        if (begun === undefined)
          return Effect.flatMap(finding ? Effect.succeed(finding) : start, (meeting) => arrive(meeting, rank, request))
        const reason = "a job has one loop of steps, and this rank has had it"
        return watch.fail(new CollectiveUsageError({ ranks: [rank], operation: "steps", reason }), { retry: "never" })
      },
      BeginSteps: (message, { rank }) =>
        isOver ? watch.send([rank], { _tag: "SnapshotsOver" }) : arrive(beginning, rank, message),
      SnapshotTaken: (taken, { rank }) =>
        (taken.serial === taking?.serial && taking.meeting.arrive(rank, taken)) || Effect.void,
      AwaitSnapshotPlan: ({ serial }, { rank }) =>
        Effect.sync(() => void (!isOver && serial > (taking?.serial ?? 0) && meetings.block(rank))),
      ReadSnapshotChunk: ({ name, offset }, { rank }) => {
        const [holder, header] = [holderOf(rank), origin?.memory?.header]
        if (holder === undefined || header === undefined) return Effect.void
        return watch.background(
          Effect.either(holder.read({ id: idOf(header), name, offset })),
          Either.match({
            onRight: ({ bytes }) => watch.send([rank], { _tag: "SnapshotChunk", bytes }),
            onLeft: ({ message }) =>
              watch.fail(new CheckpointReadError({ ranks: [], step: header.step, reason: message }))
          })
        )
      },
      // A chunk that is lost leaves its part too short to be held.
      StoreSnapshotChunk: ({ bytes, name, serial }, { rank }) =>
        watch.background(
          Effect.ignore(holderOf(rank)?.append({ id: idOf({ attempt, serial }), name, bytes }) ?? Effect.void),
          () => watch.send([rank], { _tag: "SnapshotChunkStored" })
        ),
      RefuseSnapshot: ({ reason, remedy }) => watch.fail(unusable(folder.place, reason, remedy), { retry: "never" }),
      SnapshotWarning: ({ message }) => (history.said.size < maxWarnings ? warn(message, message) : Effect.void),
      LeaveSteps: (_, { rank }) => {
        if (beginning !== undefined) left.add(rank)
        return meetings.leave(rank)
      },
      Done: (_, from) => leave(from)
    },
    on: { Exited: ({ code, rank }) => (code === 0 ? leave(watch.ranks[rank]) : Effect.void) },
    served: meetings.served,
    progressAt: meetings.progressAt,
    conclude: (outcome) => Effect.sync(() => conclude(outcome))
  }
})

/** The supervisor's side of `steps`. docs/snapshots.md describes what it does. */
export const snapshots = (checkpointing: Checkpointing): JobRule =>
  Effect.map(Clock.currentTimeMillis, (persistedAt) => {
    const history: History = {
      ...{ pace: firstPace, pacedFor: "memory", persistedAt, said: new Set() },
      ...{ lastUptime: undefined, streak: undefined, ranOutOfMemory: false }
    }
    return (watch) => {
      const checkpoints = checkpointing.of(watch)
      if (watch.oneForOne) return Effect.succeed(withOneForOne(watch))
      return checkpoints === undefined ? Effect.succeed({}) : inAttempt(watch, history, checkpoints)
    }
  })
