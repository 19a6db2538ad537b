import { expect, it } from "@effect/vitest"
import { Duration, Effect, TestClock } from "effect"
import { makeAlarms } from "../../src/layers/watchdog/engine/alarms.js"
import { type Deadline, makeDeadlines } from "../../src/layers/watchdog/engine/deadlines.js"

/** Sets one deadline at time 0, with `hangWarn` at 10 s, and keeps a log of what it does and when. */
const watching = Effect.fnUntraced(function* (wait: Pick<Deadline, "limit" | "movedAt">) {
  const alarms = yield* makeAlarms((effect) => effect)
  const log: Array<string> = []
  const note = (what: string) => Effect.sync(() => void log.push(`${alarms.now() / 1000} s: ${what}`))
  makeDeadlines(alarms, Duration.seconds(10)).deadline({
    ...wait,
    key: "wait",
    since: 0,
    warn: () => note("warn"),
    expire: (limit) => note(`expire after ${Duration.toSeconds(limit)} s`)
  })
  return { log, cancel: () => alarms.cancel("wait") }
})

it.scoped("warns each time that the wait has doubled, and expires once", () =>
  Effect.gen(function* () {
    const { log } = yield* watching({ limit: () => Duration.seconds(80) })
    yield* TestClock.adjust("1 hour")
    expect(log).toEqual(["10 s: warn", "20 s: warn", "40 s: warn", "80 s: expire after 80 s"])
  })
)

it.scoped("follows a limit that has grown since it was set", () =>
  Effect.gen(function* () {
    let limit = Duration.seconds(4)
    const { log } = yield* watching({ limit: () => limit })
    yield* TestClock.adjust("3 seconds")
    limit = Duration.seconds(9)
    yield* TestClock.adjust("1 hour")
    expect(log).toEqual(["9 s: expire after 9 s"])
  })
)

it.scoped("does nothing while the wait is excused, and then counts from the last progress", () =>
  Effect.gen(function* () {
    let movedAt: number | undefined
    const { log } = yield* watching({ limit: () => Duration.seconds(15), movedAt: () => movedAt })
    yield* TestClock.adjust("103 seconds")
    movedAt = 103_000
    yield* TestClock.adjust("1 hour")
    expect(log).toEqual(["113 s: warn", "118 s: expire after 15 s"])
  })
)

it.scoped("only warns of a wait with no limit, until it is cancelled", () =>
  Effect.gen(function* () {
    const { cancel, log } = yield* watching({ limit: () => Duration.infinity })
    yield* TestClock.adjust("30 seconds")
    cancel()
    yield* TestClock.adjust("1 hour")
    expect(log).toEqual(["10 s: warn", "20 s: warn"])
  })
)
