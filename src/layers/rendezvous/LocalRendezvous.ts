import { hostname } from "node:os"
import * as Clock from "effect/Clock"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import type { Attempt, ChargedFailure } from "../../services/Attempt.js"
import { Journal } from "../../services/Journal.js"
import { isCharged, type Membership, Rendezvous } from "../../services/Rendezvous.js"
import { freePort } from "./network/freePort.js"

export interface Options {
  /**
   * Where PyTorch's store is served; without a port, each attempt gets a fresh one. Leave it out for workers that
   * need no store, and the layer does no I/O.
   */
  readonly master?: { readonly address: string; readonly port?: number | undefined } | undefined
}

const serveTorchStore = (host: string, port: number, worldSize: number): Attempt["serveTorchStore"] =>
  Effect.fnUntraced(function* (onRefusal) {
    const server = yield* Effect.promise(() => import("./torch-store/server.js"))
    yield* server.serveTorchStore({ host, port }, { worldSize, onRefusal })
    return { port, fallbackPort: yield* freePort }
  })

const make = Effect.fnUntraced(function* ({ master }: Options) {
  const { firstAttempt, runId } = yield* Journal
  const newFailures: Array<ChargedFailure> = []
  let restarts = 0
  let next = firstAttempt

  const settle: Membership["settle"] = Effect.fnUntraced(function* (workers, judge) {
    const outcome = yield* judge.watch(workers)
    const at = yield* Clock.currentTimeMillis
    const verdict = yield* judge.decide(outcome, newFailures.splice(0), at)
    if (isCharged(outcome) && verdict.restartAfter !== null) {
      newFailures.push({ error: outcome.error, at })
      restarts++
    }
    return verdict
  })

  return Rendezvous.of({
    join: Effect.fnUntraced(function* ({ workers }) {
      const endpoint = master && { address: master.address, port: master.port ?? (yield* freePort) }
      const attempt: Attempt = {
        runId,
        number: next++,
        restarts,
        worldSize: workers.length,
        nodes: [{ host: hostname(), firstRank: 0, size: workers.length }],
        nodeRank: 0,
        ranks: workers.map((_, rank) => rank),
        master: endpoint,
        serveTorchStore: endpoint && serveTorchStore(endpoint.address, endpoint.port, workers.length)
      }
      return { attempt, settle }
    })
  })
})

/** A job of one node. */
export const layer = (options: Options = {}): Layer.Layer<Rendezvous, never, Journal> =>
  Layer.effect(Rendezvous, make(options))
