import { setFlagsFromString } from "node:v8"
import { runInNewContext } from "node:vm"
import { expect, it } from "@effect/vitest"
import { Effect, Schedule } from "effect"
import { Collective, LocalRendezvous, launch } from "effect-regroup"

setFlagsFromString("--expose-gc")
const collect = runInNewContext("gc")

it.live("a job lets go of the errors and spans of its earlier attempts", () =>
  Effect.gen(function* () {
    // Enough for the first ones to have left the events that the journal replays.
    const restarts = 400
    const [errors, spans]: Array<Array<WeakRef<object>>> = [[], []]
    const kept = (refs: Array<WeakRef<object>>) => refs.slice(1, 20).filter((ref) => ref.deref()).length
    const worker = Effect.gen(function* () {
      if ((yield* Collective).attempt < restarts) return yield* Effect.fail("bad batch")
      // A WeakRef holds its target until the turn of the event loop in which it was made is over.
      yield* Effect.sleep(1)
      collect()
      return { errors: kept(errors), spans: kept(spans) }
    })
    const restart = Schedule.tapInput(Schedule.forever, (error: object) =>
      Effect.sync(() => errors.push(new WeakRef(error)))
    )
    const tracer = yield* Effect.tracer
    const watching: typeof tracer = {
      ...tracer,
      span: (...args) => {
        const span = tracer.span(...args)
        if (span.name === "regroup.attempt") spans.push(new WeakRef(span))
        return span
      }
    }
    // Only a join that has to wait, as this one does for a free port, leaves its span in the fiber that raced it.
    const rendezvous = LocalRendezvous.layer({ master: { address: "127.0.0.1" } })
    const job = launch(worker, { restart, rendezvous })
    expect(yield* Effect.withTracer(job, watching)).toEqual([{ errors: 0, spans: 0 }])
    expect([errors.length, spans.length]).toEqual([restarts, restarts + 1])
  })
)
