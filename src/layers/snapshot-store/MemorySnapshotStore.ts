import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import * as Schedule from "effect/Schedule"
import type { Attempt } from "../../services/Attempt.js"
import { type Channels, type Contact, Rendezvous } from "../../services/Rendezvous.js"
import {
  type AnswerOf,
  type Holder,
  type HolderCalls,
  HolderError,
  type RequestOf,
  type Save,
  SnapshotStore
} from "../../services/SnapshotStore.js"
import { CheckpointStorage } from "../checkpoint-store/CheckpointStorage.js"
import { withRetries } from "../checkpoint-store/storage.js"
import { makeMemory } from "./memory.js"
import { makeReach, serveHolder } from "./remote.js"

/** The leading node and the next: one of them saves the last snapshot. */
const heirCount = 2

/** At the job's end: how often an heir is asked, how long it may be silent, and how often it may not have heard yet. */
const polling = { every: "100 millis", silence: "5 seconds", unaware: 30 } as const

const noChannels = new HolderError({ message: "the job's Rendezvous has no channels between its nodes" })

const make = Effect.gen(function* () {
  const { channels } = yield* Rendezvous
  const alone: Pick<Channels, "open"> = { open: () => Effect.fail({ reason: noChannels.message }) }
  const reach = yield* makeReach(channels ?? alone)
  let entered: RequestOf<"enter"> | undefined
  let phase: AnswerOf<"state">["phase"] = "running"

  const attempt = () => entered?.attempt ?? -1
  const own: HolderCalls = {
    ...(yield* makeMemory(withRetries(yield* CheckpointStorage), reach, attempt)),
    enter: (request) =>
      Effect.sync(() => {
        if (request.attempt >= attempt()) entered = request
        return {}
      }),
    state: () => Effect.sync(() => ({ attempt: attempt(), phase }))
  }
  if (channels !== undefined) yield* serveHolder(channels, own)

  const holdersAt = (contacts: ReadonlyArray<Contact>, place: number): ReadonlyArray<Holder> =>
    contacts.length === 0
      ? [{ ...own, contact: undefined }]
      : contacts.map((contact, node) => ({ ...(node === place ? own : reach(contact)), contact }))

  const holders = Effect.fnUntraced(function* ({ confirm, nodeRank, nodes, number, runId }: Attempt) {
    const everyone = nodes.length === 1 ? [] : yield* channels?.contacts ?? noChannels
    const all = holdersAt(everyone, nodeRank)
    const heirs = everyone.slice(0, heirCount)
    const enter = (holder: Holder, place: number) =>
      holder.enter({
        attempt: number,
        place,
        runId: confirm && runId,
        heirs,
        everyone: place < heirCount ? everyone : []
      })
    yield* Effect.forEach(all, enter, { concurrency: "unbounded", discard: true })
    return all
  })

  const ask = (holder: HolderCalls) => Effect.timeout(holder.state({}), polling.silence)

  /** Succeeds once the heir has saved, or goes on with the job. Fails if it is gone. */
  const outlast = (heir: HolderCalls) =>
    Effect.suspend(() => {
      let unaware = 0
      const isDone = (state: AnswerOf<"state">) =>
        state.phase === "over" ||
        state.attempt > attempt() ||
        (state.phase === "running" && ++unaware > polling.unaware)
      return Effect.repeat(ask(heir), { until: isDone, schedule: Schedule.spaced(polling.every) })
    })

  const ending = Effect.sync(() => {
    if (phase === "running") phase = "ending"
  })

  const finish = Effect.fnUntraced(
    function* (save: Save) {
      yield* ending
      const { saved, snapshots } = yield* Effect.orDie(own.list({}))
      if (entered === undefined || snapshots.every(({ header }) => header.step <= (saved ?? -1))) return
      const { everyone, heirs, place, runId } = entered
      for (const heir of heirs.slice(0, place)) if (yield* Effect.isSuccess(outlast(reach(heir)))) return
      if (place >= heirCount) return
      const asked = holdersAt(everyone, place).map((holder) => Effect.map(ask(holder), (state) => ({ holder, state })))
      const answers = yield* Effect.allSuccesses(asked, { concurrency: "unbounded" })
      // The job went on without this node.
      if (answers.some(({ state }) => state.attempt > attempt())) return
      const reached = answers.map(({ holder }) => holder)
      yield* save(reached, runId)
    },
    Effect.ensuring(
      Effect.sync(() => {
        phase = "over"
      })
    )
  )

  return SnapshotStore.of({ holders, ending, finish })
})

/**
 * Holds snapshots in the memory of the job's nodes. `launch` and the command have it by themselves. Under `supervise`
 * without it, snapshots go to disk.
 */
export const layer = (): Layer.Layer<SnapshotStore, never, Rendezvous> => Layer.scoped(SnapshotStore, make)
