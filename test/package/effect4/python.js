import { Effect, Schema, Stream } from "effect"
import { launch } from "effect-regroup/v4"

const [failures, lines] = [[], []]
const results = await Effect.runPromise(
  launch(
    { python: "train.py" },
    {
      restart: 1,
      success: Schema.Struct({ loss: Schema.Number }),
      output: ({ attempt, line, stream }) =>
        Effect.sync(() => stream === "stdout" && lines.push(`${attempt}: ${line}`)),
      observe: Stream.runForEach(({ verdict }) =>
        Effect.sync(() => verdict?.outcome.error && failures.push(verdict.outcome.error.summary))
      )
    }
  )
)
console.log(JSON.stringify({ failures, lines, results }))
