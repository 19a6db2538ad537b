import { Effect, Logger, LogLevel, Stream } from "effect"
import { Checkpoints, Collective, type JournalEntry, type LaunchOptions, launch, Monitor } from "effect-regroup"
import { runVirtually } from "../../src/programs/testing/virtualTime.js"

const services = Effect.all({ checkpoints: Checkpoints, group: Collective, monitor: Monitor })
export type Services = Effect.Effect.Success<typeof services>

/** Runs a job of fibers to its end in virtual time. */
export const runJob = Effect.fnUntraced(function* <A, E>(
  body: (services: Services) => Effect.Effect<A, E>,
  options: LaunchOptions = {}
) {
  const entries: Array<JournalEntry> = []
  const observe = Stream.runForEach((entry: JournalEntry) => Effect.sync(() => entries.push(entry)))
  const job = launch(Effect.flatMap(services, body), { worldSize: 2, observe, ...options })
  const { exit } = yield* runVirtually(Logger.withMinimumLogLevel(Effect.either(job), LogLevel.None), 1)
  const events = <Tag extends JournalEntry["_tag"]>(tag: Tag) =>
    entries.filter((entry): entry is Extract<JournalEntry, { _tag: Tag }> => entry._tag === tag)
  return {
    result: yield* exit ?? Effect.die("stalled"),
    events,
    warnings: (topic: string) => events("Notice").flatMap((notice) => (notice.topic === topic ? [notice.message] : [])),
    /** Those of each attempt's verdict. */
    notes: events("AttemptDecided").map(({ verdict: { outcome } }) => ("notes" in outcome ? outcome.notes.join() : ""))
  }
})
