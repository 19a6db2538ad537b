/** The snapshots that an attempt has in memory: which are kept, copied to another node, and written to disk. */
import * as Clock from "effect/Clock"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Fiber from "effect/Fiber"
import type * as Scope from "effect/Scope"
import type { WrittenPart } from "../../../../services/protocol/snapshot.js"
import { type Header, type HolderError, idOf } from "../../../../services/SnapshotStore.js"
import { type Context, onEachNode } from "./context.js"
import { newestWhole, type Whole } from "./inventory.js"
import { notSaved, persist } from "./persisting.js"
import type { Origin } from "./restoring.js"

/** A small copy to another node is awaited, so that it ties up no third buffer. A large one rests nine times its excess. */
const mirroring = { awaitedMillis: 50, freeMillis: 100, rest: 9, failuresToWarn: 3 }

export interface Held {
  /** `parts` is by node. */
  readonly add: (header: Header, parts: ReadonlyArray<ReadonlyArray<WrittenPart>>) => Effect.Effect<void, HolderError>
  /** The ranks have written this step to disk themselves, so no snapshot in memory is needed. */
  readonly supersede: (step: number) => void
  /** Starts what is due in the background, lets go of what is not needed, and gives what is kept. */
  readonly tend: (recycling: boolean) => Effect.Effect<ReadonlyArray<Header>, HolderError>
  /** Returns once the latest is on disk, or has failed to get there. */
  readonly persistNow: Effect.Effect<void>
}

export const makeHeld = Effect.fnUntraced(function* (
  { folder, history, holders, warn, watch }: Context,
  origin: Origin
): Effect.fn.Return<Held, never, Scope.Scope> {
  const scope = yield* Effect.scope
  const inBackground = (work: Effect.Effect<void>) => Effect.forkIn(Effect.interruptible(work), scope)
  let { safe, saved } = origin
  let latest = origin.memory
  let beingMirrored: Whole | undefined
  let beingSaved: Whole | undefined
  let saving: Fiber.Fiber<void> = Fiber.void
  let [mirrorAfter, mirrorFailures] = [0, 0]

  /** Each node gets the own parts of the node before it. */
  const mirror = Effect.fnUntraced(function* (whole: Whole) {
    const beganAt = watch.now()
    const byNode = holders.map((): Array<Whole["own"][number]> => [])
    for (const part of whole.own) byNode[part.nodes[0] ?? 0]?.push(part)
    const copied = yield* Effect.either(
      onEachNode(holders, (holder, node) => {
        const [from, parts = []] = [holders.at(node - 1)?.contact, byNode.at(node - 1)]
        return from ? holder.copy({ header: whole.header, parts, from }) : Effect.void
      })
    )
    mirrorAfter = watch.now() + Math.max(0, watch.now() - beganAt - mirroring.freeMillis) * mirroring.rest
    beingMirrored = undefined
    if (copied._tag === "Right") [safe, mirrorFailures] = [latest && whole, 0]
    // The first failures may only mean that a node is lost, which its verdict will say.
    else if (++mirrorFailures === mirroring.failuresToWarn) {
      const consequence = "so the loss of a node goes back to the last one on disk"
      yield* warn("mirror", `snapshots cannot be copied between nodes, ${consequence}: ${copied.left.message}`)
    }
  })

  const save = Effect.fnUntraced(function* (whole: Whole) {
    const { step } = whole.header
    const result = yield* Effect.either(persist(folder, holders, whole))
    history.persistedAt = yield* Clock.currentTimeMillis
    beingSaved = undefined
    if (result._tag === "Right") {
      saved = step
      history.said.delete("persist")
    } else yield* warn("persist", notSaved(step, result.left))
  })

  const unsaved = () => (latest !== undefined && latest.header.step !== saved ? latest : undefined)

  const startMirror = Effect.suspend(() => {
    if (holders.length < 2 || beingMirrored || !latest || latest === safe || watch.now() < mirrorAfter)
      return Effect.void
    beingMirrored = latest
    return Effect.flatMap(inBackground(mirror(latest)), (fiber) =>
      Effect.timeoutOption(Fiber.await(fiber), mirroring.awaitedMillis)
    )
  })

  const startSaving = Effect.gen(function* () {
    const whole = unsaved()
    if (whole === undefined || beingSaved === whole) return
    yield* Fiber.interrupt(saving)
    beingSaved = whole
    saving = yield* inBackground(save(whole))
  })

  const tend = Effect.fnUntraced(function* (recycling: boolean) {
    const isDue =
      (yield* Clock.currentTimeMillis) - history.persistedAt >= Duration.toMillis(watch.settings.persistEvery)
    if (isDue && beingSaved === undefined) yield* startSaving
    yield* startMirror
    const kept = [...new Set([latest, safe, beingMirrored, beingSaved])].flatMap((whole) => whole?.header ?? [])
    const request = { attempt: watch.attempt.number, ids: kept.map(idOf), saved, recycling }
    yield* onEachNode(holders, (holder) => holder.keep(request))
    return kept
  })

  return {
    tend,
    add: Effect.fnUntraced(function* (header, parts) {
      yield* onEachNode(holders, (holder, node) => holder.hold({ header, parts: parts[node] ?? [] }))
      latest = newestWhole(parts.map((own) => ({ snapshots: [{ header, parts: own }] }))) ?? latest
    }),
    supersede: (step) => {
      ;[saved, latest, safe] = [step, undefined, undefined]
    },
    persistNow: Effect.all([startMirror, startSaving, Effect.suspend(() => Fiber.await(saving))], { discard: true })
  }
})
