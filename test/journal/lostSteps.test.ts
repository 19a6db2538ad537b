import { expect, it } from "@effect/vitest"
import * as Effect from "effect/Effect"
import * as Stream from "effect/Stream"
import * as FileJournal from "../../src/layers/journal/FileJournal.js"
import { LostSteps } from "../../src/layers/journal/lostSteps.js"
import { type JobEvent, Journal } from "../../src/services/Journal.js"
import { workspace } from "../support/job.js"

const steps = (attempt: number, ...all: Array<number>): Array<JobEvent> =>
  all.flatMap((step) => [0, 1].map((rank) => ({ _tag: "Reported", attempt, rank, step, metrics: {} }) as const))

const resumed: JobEvent = { _tag: "CheckpointResumed", attempt: 1, step: 20, path: "" }
const succeeded: JobEvent = { _tag: "JobEnded", status: "succeeded" }

it.each([
  ["at step 1", [...steps(0, 1, 25), ...steps(1, 1, 2)], [25]],
  ["at step 0, each time", [...steps(0, 0, 25), ...steps(1, 0, 9), ...steps(2, 0)], [25, 9]],
  ["after an attempt without steps", [...steps(0, 1, 25), ...steps(2, 1)], [25]],
  ["from a checkpoint", [...steps(0, 1, 25), ...steps(1, 21)], []],
  ["with an evaluation of a resumed model", [...steps(0, 1, 25), resumed, ...steps(1, 0, 21)], []],
  ["after hardly any progress", [...steps(0, 1, 2), ...steps(1, 1)], []],
  ["with a count that each epoch resets", [...steps(0, 0, 50, 0, 25), ...steps(1, 0)], []],
  ["after the run succeeded", [...steps(0, 1, 25), succeeded, ...steps(1, 1)], []]
])("a restart %s", (_, events, lost) => {
  const lostSteps = new LostSteps()
  expect(events.flatMap((event) => lostSteps.apply(event) ?? [])).toMatchObject(
    lost.map((count) => ({ level: "warning", message: expect.stringContaining(`${count} steps were lost`) }))
  )
})

it.live("steps that another journal of the folder recorded count as lost too", () =>
  Effect.gen(function* () {
    const layer = FileJournal.layer({ directory: workspace() })
    const record = (events: Array<JobEvent>) => Effect.tap(Journal, (journal) => Effect.forEach(events, journal.record))
    yield* Effect.provide(record(steps(0, 1, 40)), layer)
    const notices = yield* record(steps(1, 1, 2)).pipe(
      Effect.flatMap(({ events }) =>
        Stream.runCollect(
          Stream.take(
            Stream.filter(events, ({ _tag }) => _tag === "Notice"),
            1
          )
        )
      ),
      Effect.provide(layer)
    )
    expect([...notices]).toMatchObject([
      { attempt: 1, topic: "progress", message: expect.stringContaining("40 steps") }
    ])
  })
)
