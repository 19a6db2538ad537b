import { Console, Effect, Schema } from "effect"
import { Rpc } from "effect/rpc"
import { Collective, Inbox, runWorker, start } from "effect-regroup/v4"

const Pid = Rpc.make("Pid", { success: Schema.Option(Schema.Number) })

const worker = Effect.gen(function* () {
  const [{ attempt }, inbox] = yield* Effect.all([Collective, Inbox])
  const hold = Effect.andThen(Console.log(`holding in ${process.pid}`), Effect.never)
  yield* inbox.serve(Pid, { Pid: () => (attempt === 0 ? hold : Effect.succeedSome(process.pid)) })
})

const application = Effect.gen(function* () {
  const job = yield* start(import.meta.url, { recovery: "one-for-one", restart: 1 })
  const lost = []
  const answer = yield* job.call(Pid).pipe(
    Effect.tapError(({ _tag, signal }) => Effect.sync(() => lost.push(`${_tag} ${signal}`))),
    Effect.retry({ times: 1 })
  )
  yield* job.stop
  console.log(JSON.stringify({ lost, pid: answer.value }))
})

if (process.env.RANK === undefined) await Effect.runPromise(Effect.scoped(application))
else runWorker(worker)
