import { deserialize, serialize } from "node:v8"
import * as Clock from "effect/Clock"
import * as Effect from "effect/Effect"
import * as Mailbox from "effect/Mailbox"
import * as Option from "effect/Option"
import * as Schema from "effect/Schema"
import { CheckpointReadError } from "../../errors/checkpoint.js"
import { CollectiveUsageError } from "../../errors/collective.js"
import type { SupervisorMessage } from "../../services/Protocol.js"
import { maxArrayBytes, maxChunkBytes } from "../../services/protocol/collective.js"
import type { Metrics } from "../../services/protocol/lifecycle.js"
import {
  type FoundSnapshot,
  ownPart,
  type ReadablePart,
  type SnapshotPlan,
  sharedPart,
  sliceOf
} from "../../services/protocol/snapshot.js"
import type { Snapshots, StepsOptions } from "../../services/Snapshots.js"
import type { WorkerLink } from "../../services/WorkerLink.js"
import { CheckpointStorage } from "../checkpoint-store/CheckpointStorage.js"
import { withRetries } from "../checkpoint-store/storage.js"
import type { WorkerCheckpoints } from "./checkpoints.js"
import { summarize } from "./failure.js"

type Tagged<Tag> = Extract<SupervisorMessage, { _tag: Tag }>

const nothing = new Uint8Array()
const now = Effect.map(Clock.currentTimeNanos, (nanos) => Number(nanos / 1000n) / 1000)

/** The supervisor's messages of these kinds, from now on. A wait for one is interrupted when the attempt ends. */
const listen = Effect.fnUntraced(function* <Tag extends SupervisorMessage["_tag"]>(
  link: WorkerLink["Type"],
  ...tags: ReadonlyArray<Tag>
) {
  const heard = yield* Mailbox.make<Tagged<Tag>>()
  for (const tag of tags) yield* link.on(tag, (message) => heard.offer(message))
  yield* link.on("Teardown", () => heard.end)
  return {
    next: Effect.orElse(heard.take, () => Effect.interrupt),
    isEmpty: () => !Option.getOrNull(heard.unsafeSize())
  }
})

/** The rank's state in the snapshot. Replicated state is all in the first slice. */
const restore = Effect.fnUntraced(function* <A, I, R>(
  link: WorkerLink["Type"],
  { parts, step, worldSize }: FoundSnapshot,
  schema: Schema.Schema<A, I, R>
) {
  const storage = withRetries(yield* CheckpointStorage)
  const chunks = yield* listen(link, "SnapshotChunk")
  const refuse = (reason: string, remedy: string) =>
    Effect.zipRight(
      link.send({ _tag: "RefuseSnapshot", reason: `the snapshot of step ${step} ${reason}`, remedy }),
      Effect.never
    )

  const read = Effect.fnUntraced(function* ({ file, name, size }: ReadablePart) {
    if (file !== undefined) return yield* Effect.flatten(storage.read(file.path))
    const bytes = Buffer.allocUnsafeSlow(size)
    for (let offset = 0; offset < size; offset += maxChunkBytes) {
      yield* link.send({ _tag: "ReadSnapshotChunk", name, offset })
      bytes.set((yield* chunks.next).bytes, offset)
    }
    return bytes
  })

  const shared = parts.find(({ name, size }) => sliceOf(name)?.index === 0 && size > 0)
  const part =
    shared ?? (worldSize === link.worldSize ? parts.find(({ name }) => name === ownPart(link.rank)) : undefined)
  if (part === undefined) {
    const reason = `has a state for each of ${worldSize} ranks, which cannot be carried to ${link.worldSize}`
    return yield* refuse(reason, `Run the job with ${worldSize} ranks. Only a replicated state goes on at a new size.`)
  }
  const bytes = yield* Effect.catchAll(read(part), ({ message: reason }) =>
    Effect.die(new CheckpointReadError({ ranks: [link.rank], step, reason }))
  )
  return yield* Effect.try((): unknown => deserialize(bytes)).pipe(
    Effect.flatMap(Schema.decodeUnknown(schema)),
    Effect.catchAll(({ message }) =>
      refuse(
        `does not fit the Schema: ${message.slice(0, 1000)}`,
        "Use a Schema that reads it, or name another folder."
      )
    )
  )
})

/** The worker's end of `Snapshots`. `metrics` gives what the rank has reported. */
export const makeSnapshots = (
  link: WorkerLink["Type"],
  checkpoints: WorkerCheckpoints,
  metrics: () => Metrics
): Snapshots["Type"] => {
  const misuse = (reason: string, limit?: number) =>
    Effect.die(new CollectiveUsageError({ ranks: [link.rank], operation: "steps", reason, limit }))

  const toBytes = <A, I, R>(schema: Schema.Schema<A, I, R>, state: A) =>
    Schema.encode(schema)(state).pipe(
      Effect.flatMap((encoded) => Effect.try({ try: () => serialize(encoded), catch: (error) => error })),
      Effect.catchAll((error) => misuse(`its state cannot be encoded: ${summarize(error)}`)),
      Effect.filterOrElse(
        ({ length }) => length <= maxArrayBytes,
        ({ length }) => misuse(`its state takes ${length} bytes, and may take ${maxArrayBytes}`, maxArrayBytes)
      )
    )

  const steps: Snapshots["Type"]["steps"] = Effect.fnUntraced(
    function* <A, I, RS, E, R>(
      count: number,
      { initial, replicated, schema }: StepsOptions<A, I, RS>,
      makeStep: (state: A, step: number) => Effect.Effect<A, E, R>
    ) {
      if (!(count >= 0 && count === Math.trunc(count)))
        return yield* misuse("the count must be a whole number, 0 or more")
      const answers = yield* listen(link, "SnapshotFound")
      const plans = yield* listen(link, "SnapshotPlan", "SnapshotsOver")
      const receipts = yield* listen(link, "SnapshotChunkStored")

      yield* link.send({ _tag: "FindSnapshot" })
      const { snapshot, witness } = yield* answers.next
      yield* checkpoints.checkShared(witness)
      let state = snapshot === null ? initial : yield* restore(link, snapshot, schema)
      let step = snapshot?.step ?? 0
      yield* link.send({ _tag: "BeginSteps", step })

      /** The plan that is not yet carried out, or the end of all plans. */
      let plan: Tagged<"SnapshotPlan" | "SnapshotsOver"> | undefined = yield* plans.next
      let before = { serial: 0, step, until: step, at: yield* now, waited: 0 }

      const upload = Effect.fnUntraced(function* (serial: number, name: string, bytes: Uint8Array) {
        for (let offset = 0; offset < bytes.length; offset += maxChunkBytes) {
          yield* link.send({
            _tag: "StoreSnapshotChunk",
            serial,
            name,
            bytes: bytes.subarray(offset, offset + maxChunkBytes)
          })
          yield* receipts.next
        }
      })

      const take = Effect.fnUntraced(function* ({ gap, serial, slice, to }: SnapshotPlan, last: boolean) {
        const [beganAt, { waited }] = [yield* now, before]
        const stepTime = step > before.step ? (beganAt - before.at - waited) / (step - before.step) : undefined
        const bytes = replicated && slice.index > 0 ? nothing : yield* toBytes(schema, state)
        const files = [
          [ownPart(link.rank), replicated ? nothing : bytes],
          [sharedPart(slice), replicated ? bytes : nothing]
        ] as const
        const about = { step, metrics: metrics() }
        const failure =
          to !== "disk"
            ? undefined
            : yield* checkpoints
                .saveSnapshot(about, (folder) =>
                  Effect.forEach(files, ([name, content]) => folder.write(name, content))
                )
                .pipe(Effect.match({ onSuccess: () => undefined, onFailure: ({ reason }) => reason }))
        before = { serial, step, until: step + gap, at: yield* now, waited: 0 }
        const parts = files.map(([name, { length }]) => ({ name, size: length }))
        const taken = { ...about, serial, parts, cost: before.at - beganAt, waited, stepTime, last, failure }
        yield* Effect.forEach(to === "memory" ? files : [], (file) => upload(serial, ...file)).pipe(
          Effect.zipRight(link.send({ _tag: "SnapshotTaken", ...taken, fingerprint: `${replicated === true}` })),
          Effect.fork
        )
      })

      const followPlans = Effect.fnUntraced(function* (last: boolean) {
        for (;;) {
          if (plan === undefined) {
            if (!last && step < before.until) return
            const beganAt = yield* now
            if (plans.isEmpty()) yield* link.send({ _tag: "AwaitSnapshotPlan", serial: before.serial + 1 })
            plan = yield* plans.next
            before.waited += (yield* now) - beganAt
          }
          if (plan._tag === "SnapshotsOver" || (!last && step < plan.step)) return
          yield* take(plan, last)
          plan = undefined
        }
      })

      for (; ; step++) {
        yield* link.send({ _tag: "Report", step, metrics: {} })
        const stops = step < count && (yield* checkpoints.shouldStop)
        yield* followPlans(stops || step >= count)
        if (stops) return yield* Effect.interrupt
        if (step >= count) return state
        state = yield* makeStep(state, step)
      }
    },
    Effect.ensuring(link.send({ _tag: "LeaveSteps" }))
  )
  return { steps }
}
