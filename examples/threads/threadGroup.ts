/** A WorkerGroup whose ranks are worker threads. It uses only the public names of effect-regroup. */
import { MessageChannel, type MessagePort, parentPort, Worker } from "node:worker_threads"
import { type Duration, Effect, Fiber, Layer, Mailbox, Schema, Stream } from "effect"
import {
  type Attempt,
  type LocalWorkers,
  type Placement,
  type RankConnection,
  SupervisorMessage,
  survives,
  type Verdict,
  type WorkerEvent,
  WorkerGroup,
  WorkerMessage
} from "effect-regroup"

/** A thread is sent one of these for each attempt, and `null` when it is to end. */
type Assignment = { readonly rank: number; readonly attempt: number; readonly port: MessagePort }

// Messages hold errors and durations, which their Schemas turn into plain data.
const toThread = { encode: Schema.encodeSync(SupervisorMessage), decode: Schema.decodeUnknownSync(SupervisorMessage) }
const fromThread = { encode: Schema.encodeSync(WorkerMessage), decode: Schema.decodeUnknownSync(WorkerMessage) }

const messagesOf = <A>(port: MessagePort) =>
  Stream.asyncPush<A>((emit) => Effect.sync(() => port.on("message", emit.single).on("close", emit.end)))

/** The thread's side. Give it to `runRank`. */
export const connections: Stream.Stream<RankConnection> = Stream.suspend(() =>
  parentPort === null ? Stream.dieMessage("this is not a worker thread") : messagesOf<Assignment | null>(parentPort)
).pipe(
  Stream.takeWhile((assignment) => assignment !== null),
  Stream.map(({ attempt, port, rank }) => ({
    rank,
    attempt,
    send: (message) => Effect.sync(() => port.postMessage(fromThread.encode(message))),
    messages: Stream.map(messagesOf(port), (message) => toThread.decode(message)),
    close: Effect.sync(() => port.close())
  }))
)

/** It waits in a fiber of its own, so that the limit holds in a finalizer too. */
const settlesWithin = (promise: Promise<unknown>, limit: Duration.DurationInput) =>
  Effect.promise(() => promise).pipe(
    Effect.timeout(limit),
    Effect.isSuccess,
    Effect.interruptible,
    Effect.fork,
    Effect.flatMap(Fiber.join)
  )

const spawn = (module: URL, argv: Array<string>, variables: object | undefined) => {
  const worker = new Worker(module, { argv, env: { ...process.env, ...variables } })
  let lastOutput = ""
  worker.on("error", (error) => (lastOutput = error.stack ?? String(error)))
  const exit = new Promise<{ code: number; lastOutput: string }>((resolve) =>
    worker.on("exit", (code) => resolve({ code, lastOutput }))
  )
  /** Asks, waits out `grace`, and then forces. */
  const end = (grace: Duration.DurationInput) =>
    Effect.sync(() => worker.postMessage(null)).pipe(
      Effect.andThen(settlesWithin(exit, grace)),
      Effect.andThen(Effect.promise(() => worker.terminate()))
    )
  return { worker, exit, end }
}

/** The supervisor's side. `module` calls `runRank`. With `inPlace`, a rank that is not blamed keeps its thread. */
export const threadGroup = (module: URL, { argv = [] as Array<string>, inPlace = false } = {}) =>
  Layer.scoped(
    WorkerGroup,
    Effect.gen(function* () {
      const threads = new Map<number, ReturnType<typeof spawn>>()
      const endAll = Effect.suspend(() => Effect.forEach(threads.values(), ({ end }) => end("30 seconds")))
      yield* Effect.addFinalizer(() => endAll)

      const start = Effect.fnUntraced(function* (attempt: Attempt, placement: Placement) {
        const events = yield* Mailbox.make<WorkerEvent>()
        const firstRank = attempt.nodes[attempt.nodeRank]?.firstRank ?? 0

        const startRank = (rank: number) => {
          const kept = threads.get(rank)
          const warm = kept !== undefined && kept.worker.threadId !== -1
          const thread = warm ? kept : spawn(module, argv, placement.workers[rank - firstRank])
          threads.set(rank, thread)
          const { port1: port, port2 } = new MessageChannel()
          thread.worker.postMessage({ rank, attempt: attempt.number, port: port2 } satisfies Assignment, [port2])

          events.unsafeOffer({ _tag: "Started", rank, pid: process.pid, mustBeReady: true, warm, onTrial: false })
          port.on("message", (encoded) => {
            const message = fromThread.decode(encoded)
            if (message._tag !== "Stack") events.unsafeOffer({ _tag: "Said", rank, message })
            else events.unsafeOffer({ _tag: "Inspected", rank, state: "sleeping", stack: message.text })
          })
          // `Exited` must follow the rank's last message.
          const closed = new Promise((resolve) => port.on("close", resolve))
          void Promise.all([thread.exit, closed]).then(([exit]) =>
            events.unsafeOffer({ _tag: "Exited", rank, ...exit, signal: null, outOfMemory: false })
          )

          const send = (message: SupervisorMessage) => port.postMessage(toThread.encode(message))
          const stop = Effect.fnUntraced(function* (verdict: Verdict | undefined, grace: Duration.DurationInput) {
            send({ _tag: "Teardown", reason: "the attempt is over" })
            const stopped = yield* settlesWithin(closed, grace)
            if (!(inPlace && stopped && survives(rank, verdict))) {
              yield* thread.end(stopped ? grace : 0)
              threads.delete(rank)
            }
            running.delete(rank)
          })
          return { send, stop }
        }
        const running = new Map(attempt.ranks.map((rank) => [rank, startRank(rank)]))

        const stop = (verdict: Verdict | undefined, grace: Duration.DurationInput) =>
          Effect.forEach([...running.values()], (rank) => rank.stop(verdict, grace), { concurrency: "unbounded" })
        yield* Effect.addFinalizer(() => stop(undefined, "30 seconds"))
        return {
          events,
          stop,
          command: (command) =>
            Effect.sync(() => {
              const message = command._tag === "Send" ? command.message : ({ _tag: "StackRequest" } as const)
              for (const rank of command.ranks) running.get(rank)?.send(message)
            })
        } satisfies LocalWorkers
      })
      return { start }
    })
  )
