import * as Deferred from "effect/Deferred"
import * as Effect from "effect/Effect"
import type { SupervisorMessage } from "../../../../services/Protocol.js"
import type { Rule, Watch } from "../../engine/rule.js"
import { watchLateWriters } from "../checkpoints/lateWriters.js"

/** One message from each rank. */
export interface Meeting<Message> {
  readonly arrive: (rank: number, message: Message) => Effect.Effect<void>
  /** In rank order. There are none if a rank has left without coming. */
  readonly all: Effect.Effect<ReadonlyArray<Message> | undefined>
}

/** The ranks meet for one thing after another. Those that hold the others up are named, as in a collective. */
export interface Meetings extends Required<Pick<Rule, "served" | "progressAt">> {
  readonly open: <Message>(operation: string) => Effect.Effect<Meeting<Message>>
  /** The rank can go no further until it is answered. */
  readonly block: (rank: number) => void
  readonly answer: (ranks: ReadonlyArray<number>, message: SupervisorMessage) => Effect.Effect<void>
  /** The rank will come to no more meetings. */
  readonly leave: (rank: number) => Effect.Effect<void>
}

const key = "snapshot"
const hint = "every rank must call steps, and make the same steps"

export const makeMeetings = (watch: Watch): Meetings => {
  const blocked = new Set<number>()
  const answeredAt = new Map<number, number>()
  let current = { operation: "", missing: new Set<number>(), watched: false, abandon: Effect.void }
  let hasAnyLeft = false

  const waiting = () => [...blocked].filter((rank) => !current.missing.has(rank))

  const watchIfWaiting = (rank: number) => {
    const { missing, operation, watched } = current
    if (watched || missing.size === 0 || missing.has(rank) || !blocked.has(rank)) return
    current.watched = true
    const writers = () => ({ missing: [...missing], absent: [...missing], waiting: waiting() })
    watchLateWriters(watch, { key, operation, writers, hintFor: () => hint })
  }

  const open = Effect.fnUntraced(function* <Message>(operation: string): Effect.fn.Return<Meeting<Message>> {
    const all = yield* Deferred.make<ReadonlyArray<Message> | undefined>()
    const messages: Array<Message> = []
    const missing = new Set(watch.ranks.map(({ rank }) => rank))
    const end = (result: ReadonlyArray<Message> | undefined) =>
      Effect.suspend(() => {
        missing.clear()
        watch.cancel(key)
        return Effect.asVoid(Deferred.succeed(all, result))
      })
    current = { operation, missing, watched: false, abandon: end(undefined) }
    if (hasAnyLeft) yield* current.abandon
    const arrive = (rank: number, message: Message) => {
      if (!missing.delete(rank)) return Effect.void
      messages[rank] = message
      return missing.size === 0 ? end(messages) : Effect.sync(() => watchIfWaiting(rank))
    }
    return { all, arrive }
  })

  return {
    open,
    block: (rank) => {
      blocked.add(rank)
      watchIfWaiting(rank)
    },
    answer: (ranks, message) => {
      for (const rank of ranks) if (blocked.delete(rank)) answeredAt.set(rank, watch.now())
      return watch.send(ranks, message)
    },
    leave: (rank) => {
      hasAnyLeft = true
      return current.missing.has(rank) ? current.abandon : Effect.void
    },
    served: () => {
      const { missing, operation } = current
      return missing.size === 0 || blocked.size === 0
        ? []
        : [{ operation, waiting: waiting(), missing: [...missing], hint }]
    },
    progressAt: ({ rank }) => (blocked.has(rank) ? watch.now() : (answeredAt.get(rank) ?? 0))
  }
}
