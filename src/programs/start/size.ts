import * as Deferred from "effect/Deferred"
import * as Effect from "effect/Effect"
import * as Option from "effect/Option"
import { ResizeError } from "../../errors/handle.js"
import type { Pool } from "../../layers/worker-group/pool/oneForOne.js"
import type { Devices } from "../../services/Devices.js"
import { jobRows } from "../../services/Settings.js"
import * as Forms from "../../services/settings/forms.js"
import type { WorkerGroup } from "../../services/WorkerGroup.js"
import type { Controls } from "../job/group.js"

interface Size extends Omit<Controls, "aroundRanks"> {
  /** Returns once an attempt has started with this many ranks on this node. */
  readonly resize: (worldSize: number) => Effect.Effect<void, ResizeError>
}

/** The number of ranks on this node, which may be changed while the job runs. */
export const makeSize = Effect.fnUntraced(function* (first: number): Effect.fn.Return<Size> {
  const offered = yield* Deferred.make<Devices["Type"]>()
  /** Held while the devices are asked, since a resize tries its number out on them. */
  const asking = (yield* Effect.makeSemaphore(1)).withPermits(1)
  const oneAtATime = (yield* Effect.makeSemaphore(1)).withPermits(1)
  const changed = yield* Effect.makeLatch()
  const reached = yield* Effect.makeLatch()
  let count = first
  /** Undefined until the first resize: the devices alone decide. */
  let wanted: number | undefined
  let placedFor: number | undefined
  let running: { readonly size: number; readonly resized: Effect.Effect<void> } | undefined

  const aroundDevices = (devices: Devices["Type"]) => {
    Deferred.unsafeDone(offered, Effect.succeed(devices))
    const place = Effect.map(devices.place, (placement) => {
      placedFor = wanted
      return { ...placement, workers: placement.workers.slice(0, wanted) }
    })
    return { ...devices, place: asking(place) }
  }

  const aroundJob = ({ group, resized }: Pool): WorkerGroup["Type"] => ({
    ...group,
    start: Effect.fnUntraced(function* (attempt, placement) {
      const size = placement.workers.length
      const workers = yield* group.start(attempt, placement)
      running = { size, resized }
      if (placedFor === wanted) yield* reached.open
      const regroup = Effect.gen(function* () {
        while (placedFor === wanted) yield* Effect.zipRight(changed.await, changed.close)
        const reason = `the application asked for ${wanted} ranks in place of ${size}`
        yield* workers.events.offer({ _tag: "StopRequested", reason: { _tag: "Resized", reason } })
      })
      yield* Effect.forkScoped(regroup)
      return workers
    })
  })

  const resize = Effect.fnUntraced(function* (worldSize: number) {
    const refuse = (reason: string) => new ResizeError({ worldSize, reason })
    const { form } = jobRows.worldSize
    if (Option.isNone(Forms.read(form, worldSize))) return yield* refuse(`it must be ${form.expected}`)
    const devices = yield* offered
    const tryOut = Effect.suspend(() => {
      const before = count
      count = worldSize
      return devices.place.pipe(
        Effect.mapError(({ message }) => refuse(message)),
        Effect.filterOrFail(
          ({ workers }) => workers.length >= worldSize,
          ({ workers }) => refuse(`its devices have room for ${workers.length}`)
        ),
        Effect.onError(() =>
          Effect.sync(() => {
            count = before
          })
        )
      )
    })
    const ask = Effect.sync(() => {
      if (worldSize === (wanted ?? running?.size)) return
      wanted = worldSize
      reached.unsafeClose()
      changed.unsafeOpen()
    })
    yield* asking(Effect.uninterruptibleMask((restore) => Effect.zipRight(restore(tryOut), ask)))
    yield* reached.await
    yield* running?.resized ?? Effect.void
  }, oneAtATime)

  const place = Effect.sync(() => ({ workers: Array.from({ length: count }, () => ({})) }))
  return { counted: { place, check: Effect.void }, aroundDevices, aroundJob, resize }
})
