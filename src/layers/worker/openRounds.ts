import * as Effect from "effect/Effect"
import type { CollectiveError } from "../../errors/collective.js"
import type { Join, Release, ReleaseChunk } from "../../services/protocol/collective.js"
import type { WorkerLink } from "../../services/WorkerLink.js"

type Payloads = ReadonlyArray<string>

/** A round that this rank has joined. One fiber at a time may wait on it. */
export interface OpenRound {
  readonly payloads: Effect.Effect<Payloads, CollectiveError>
  /** Waits until `ready` holds. It is asked whenever the round hears something, and a refusal ends the wait. */
  readonly until: (ready: () => boolean) => Effect.Effect<void, CollectiveError>
  readonly isRefused: () => boolean
  readonly sendChunk: (chunk: number, bytes: Uint8Array) => Effect.Effect<void>
  readonly onChunk: (handler: (bytes: Uint8Array) => void) => void
  /** How many chunks this rank has under way, in all the group's rounds. */
  readonly chunksInGroup: () => number
  /** Stops listening. */
  readonly leave: () => void
}

/** This rank's side of one group: it numbers the rounds, and gives each its answers. */
export interface OpenRounds {
  /** Gives the round to `joined` just before it sends the message, with no interruption between the two. */
  readonly join: (
    fields: Omit<typeof Join.Type, "_tag" | "group" | "round" | "waitsFor">,
    joined: (round: OpenRound) => void
  ) => Effect.Effect<void, CollectiveError>
  readonly release: (message: typeof Release.Type | typeof ReleaseChunk.Type) => void
  readonly refuse: (round: number, error: CollectiveError) => void
  /** Fails all rounds, now and later. The error is made only if a call needs it: every rank closes, and errors are dear. */
  readonly close: (error: () => CollectiveError) => void
  readonly closedBy: () => CollectiveError | undefined
}

/** A Deferred would do, but making one is among the dearest steps of a round. */
interface Answers {
  payloads: Payloads | undefined
  error: CollectiveError | undefined
  chunksUnderWay: number
  onChunk: ((bytes: Uint8Array) => void) | undefined
  wake: (() => void) | undefined
}

export const makeOpenRounds = (send: WorkerLink["Type"]["send"], group: string): OpenRounds => {
  const open = new Map<number, Answers>()
  let last = 0
  let chunksUnderWay = 0
  let read = 0
  let closed: (() => CollectiveError) | undefined

  const refuse: OpenRounds["refuse"] = (round, error) => {
    const answers = open.get(round)
    if (answers === undefined) return
    open.delete(round)
    chunksUnderWay -= answers.chunksUnderWay
    answers.error = error
    answers.wake?.()
  }

  const begin = (round: number, operation: (typeof Join.Type)["operation"]): OpenRound => {
    const answers: Answers = {
      payloads: undefined,
      error: undefined,
      chunksUnderWay: 0,
      onChunk: undefined,
      wake: undefined
    }
    open.set(round, answers)
    const wait = <A>(look: () => Effect.Effect<A> | undefined) =>
      Effect.async<A, CollectiveError>((resume) => {
        answers.wake = () => {
          const found = answers.error === undefined ? look() : Effect.fail(answers.error)
          if (found === undefined) return
          answers.wake = undefined
          resume(found)
        }
        answers.wake()
      })
    return {
      payloads: wait(() => answers.payloads && Effect.succeed(answers.payloads)),
      until: (ready) => wait(() => (ready() ? Effect.void : undefined)),
      isRefused: () => answers.error !== undefined,
      sendChunk: (chunk, bytes) => {
        if (answers.error !== undefined) return Effect.void
        answers.chunksUnderWay++
        chunksUnderWay++
        return send({ _tag: "JoinChunk", group, round, chunk, operation, read, bytes })
      },
      onChunk: (handler) => {
        answers.onChunk = handler
      },
      chunksInGroup: () => chunksUnderWay,
      leave: () => void open.delete(round)
    }
  }

  const oldestUnanswered = () => {
    for (const [round, answers] of open) if (answers.payloads === undefined || answers.onChunk) return round
    return undefined
  }

  return {
    join: (fields, joined) =>
      Effect.uninterruptible(
        Effect.suspend(() => {
          if (closed !== undefined) return Effect.failSync(closed)
          const waitsFor = oldestUnanswered()
          joined(begin(++last, fields.operation))
          return send({ _tag: "Join", group, round: last, waitsFor, ...fields })
        })
      ),
    release: (message) => {
      const answers = open.get(message.round)
      if (answers === undefined) return
      if (message._tag === "Release") answers.payloads = message.payloads
      else {
        answers.chunksUnderWay--
        chunksUnderWay--
        answers.onChunk?.(message.bytes)
        read = message.serial
      }
      answers.wake?.()
    },
    refuse,
    close: (error) => {
      closed ??= error
      for (const round of open.keys()) refuse(round, error())
    },
    closedBy: () => closed?.()
  }
}
