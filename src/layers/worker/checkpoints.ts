import { posix } from "node:path"
import * as Cause from "effect/Cause"
import * as Deferred from "effect/Deferred"
import * as Effect from "effect/Effect"
import * as Option from "effect/Option"
import { CheckpointReadError, CheckpointWriteError } from "../../errors/checkpoint.js"
import type { Checkpoint, CheckpointFolder, Checkpoints } from "../../services/Checkpoints.js"
import type { SupervisorMessage, WorkerMessage } from "../../services/Protocol.js"
import type { CheckpointInfo } from "../../services/protocol/checkpoint.js"
import type { WorkerLink } from "../../services/WorkerLink.js"
import { CheckpointStorage } from "../checkpoint-store/CheckpointStorage.js"
import { StorageError, syncTree, withRetries } from "../checkpoint-store/storage.js"
import { summarize } from "./failure.js"
import { makeShouldStop } from "./shouldStop.js"

const answerTags = ["CheckpointFound", "SaveOpened", "SyncSave", "SaveCommitted", "SaveFailed"] as const
type Answer = Extract<SupervisorMessage, { _tag: (typeof answerTags)[number] }>

const inside = (folder: string, name: string): Effect.Effect<string, StorageError> => {
  const path = posix.resolve(folder, name)
  return path.startsWith(`${folder}/`)
    ? Effect.succeed(path)
    : new StorageError({ message: `${JSON.stringify(name)} is not a name inside the checkpoint` })
}

const isCount = (value: number) => Number.isSafeInteger(value) && value >= 0

/** `Checkpoints`, and what snapshots use of it. */
export type WorkerCheckpoints = Checkpoints["Type"] & {
  readonly saveSnapshot: Checkpoints["Type"]["save"]
  /** Returns if this node sees the folder that the supervisor has made. */
  readonly checkShared: (witness: string | undefined) => Effect.Effect<void>
}

/** The worker's end of `Checkpoints`. */
export const makeCheckpoints = (link: WorkerLink["Type"]): Effect.Effect<WorkerCheckpoints> =>
  Effect.gen(function* () {
    const storage = withRetries(yield* CheckpointStorage)
    const shouldStop = yield* makeShouldStop(link)
    const waiters = new Map<number, Deferred.Deferred<Answer>>()
    const ended = yield* Deferred.make<Answer>()
    let ids = 0
    let shared = false

    for (const tag of answerTags) {
      yield* link.on(tag, (answer) => {
        const waiter = waiters.get(answer.id)
        return waiter === undefined ? Effect.void : Deferred.succeed(waiter, answer)
      })
    }
    // A waiter that cannot be interrupted, such as a finalizer, is ended through what it waits for.
    yield* link.on("Teardown", () => Effect.forEach([ended, ...waiters.values()], (it) => Deferred.interrupt(it)))

    const ask = Effect.fnUntraced(function* (request: Extract<WorkerMessage, { id: number }>) {
      if (yield* Deferred.isDone(ended)) return yield* ended
      const waiter = yield* Deferred.make<Answer>()
      waiters.set(request.id, waiter)
      yield* link.send(request)
      return yield* Effect.ensuring(
        waiter,
        Effect.sync(() => waiters.delete(request.id))
      )
    })

    const checkShared = Effect.fnUntraced(function* (witness: string | undefined) {
      if (witness === undefined || shared) return
      // A network file system may take a moment to show another client's new folder.
      for (let tries = 0; tries < 10 && !shared; tries++) {
        if (tries > 0) yield* Effect.sleep("300 millis")
        shared = yield* Effect.orElseSucceed(storage.exists(witness), () => false)
      }
      if (!shared) yield* Effect.zipRight(link.send({ _tag: "FolderUnseen" }), ended)
    })

    const open = (info: CheckpointInfo): Checkpoint => {
      const read = (name: string) =>
        inside(info.path, name).pipe(
          Effect.flatMap(storage.read),
          Effect.flatten,
          Effect.mapError((error) => {
            const reason = error._tag === "StorageError" ? error.message : `it has no file ${JSON.stringify(name)}`
            return new CheckpointReadError({ ranks: [link.rank], step: info.step, reason })
          })
        )
      return { ...info, read, readString: (name) => Effect.map(read(name), (bytes) => new TextDecoder().decode(bytes)) }
    }

    const latest = Effect.gen(function* () {
      const answer = yield* ask({ _tag: "FindCheckpoint", id: ++ids })
      if (answer._tag !== "CheckpointFound") return yield* Effect.dieMessage(`unexpected ${answer._tag}`)
      yield* checkShared(answer.witness)
      return Option.map(Option.fromNullable(answer.checkpoint), open)
    })

    const saving =
      (snapshot?: true): Checkpoints["Type"]["save"] =>
      ({ metrics = {}, ranks, step }, write) =>
        Effect.gen(function* () {
          const failure = ({ message }: { readonly message: string }) =>
            new CheckpointWriteError({ ranks: [link.rank], step, reason: message })
          if (!isCount(step)) return yield* failure({ message: "the step must be a whole number, 0 or more" })
          if (ranks?.length === 0 || ranks?.some((rank) => !isCount(rank) || rank >= link.worldSize)) {
            return yield* failure({ message: `its writers must be one or more ranks from 0 to ${link.worldSize - 1}` })
          }
          if (ranks?.includes(link.rank) === false) return

          const id = ++ids
          const folderAt = (path: string): CheckpointFolder => ({
            path,
            write: (name, content) =>
              inside(path, name).pipe(
                Effect.tap((file) => storage.makeFolder(posix.dirname(file))),
                Effect.flatMap((file) => storage.write(file, content)),
                Effect.mapError(failure)
              )
          })
          const take = Effect.gen(function* () {
            const opened = yield* ask({ _tag: "BeginSave", id, step, metrics, writers: ranks, snapshot })
            if (opened._tag !== "SaveOpened") return opened
            yield* checkShared(opened.witness)
            yield* write(folderAt(opened.path))
            const answer = yield* ask({ _tag: "EndSave", id })
            if (answer._tag !== "SyncSave") return answer
            yield* Effect.mapError(syncTree(storage, opened.path), failure)
            return yield* ask({ _tag: "EndSave", id })
          })
          const answer = yield* Effect.onError(take, (cause) =>
            link.send({ _tag: "AbandonSave", id, reason: summarize(Cause.squash(cause)) })
          )
          if (answer._tag === "SaveFailed") return yield* answer.error
        }).pipe(Effect.withSpan("Checkpoints.save", { attributes: { step }, captureStackTrace: false }))

    return { latest, save: saving(), saveSnapshot: saving(true), checkShared, shouldStop }
  })
