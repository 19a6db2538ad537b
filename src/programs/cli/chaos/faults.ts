import * as Chunk from "effect/Chunk"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Random from "effect/Random"
import { ranksThat } from "../../../errors/format.js"
import type { Outcome } from "../../../services/Attempt.js"

export const faultKinds = ["kill", "freeze", "preempt", "supervisor", "node", "disk"] as const
export type FaultKind = (typeof faultKinds)[number]

/** A stall takes long, so it has to be asked for. */
export const defaultKinds = (nodes: number): ReadonlyArray<FaultKind> =>
  faultKinds.filter((kind) => kind !== "disk" && (kind !== "node" || nodes > 1))

export interface Fault {
  readonly kind: FaultKind
  /** Chooses the rank or the node, as a fraction from 0 up to 1. */
  readonly where: number
  /** How long the ranks run before the fault. */
  readonly delay: Duration.Duration
}

export interface FaultOptions {
  readonly seed: number
  readonly faults: number
  readonly kinds: ReadonlyArray<FaultKind>
  readonly maxDelay: Duration.Duration
}

/** The faults that a seed stands for. They come in shuffled rounds, so that a few already cover every kind. */
export const drawFaults = ({
  faults: count,
  kinds,
  maxDelay,
  seed
}: FaultOptions): Effect.Effect<ReadonlyArray<Fault>> =>
  Effect.gen(function* () {
    const random = Random.make(seed)
    const faults: Array<Fault> = []
    while (faults.length < count) {
      for (const kind of Chunk.toArray(yield* random.shuffle(kinds))) {
        faults.push({ kind, where: yield* random.next, delay: Duration.times(maxDelay, yield* random.next) })
      }
    }
    return faults.slice(0, count)
  })

export interface Problem {
  readonly kind: "blame" | "stall" | "leak" | "failure" | "output"
  readonly message: string
}

export const describeOutcome = (outcome: Outcome): string =>
  outcome._tag === "Failed" ? `${outcome.error.message} (${outcome.error._tag})` : outcome._tag.toLowerCase()

/** A fault must be blamed on the ranks that it hit and no other, and a pre-emption on none. */
export const checkBlame = (hit: ReadonlyArray<number>, outcome: Outcome): Problem | undefined => {
  const blamed = outcome._tag === "Failed" ? outcome.error.ranks : []
  if (hit.length === 0 ? outcome._tag === "Interrupted" : `${blamed}` === `${hit}`) return undefined
  const message = `${ranksThat(hit, "was", "were")} at fault, but the verdict was: ${describeOutcome(outcome)}`
  return { kind: "blame", message }
}
