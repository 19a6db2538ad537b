import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import { formatDuration, ranksThat } from "../../../../errors/format.js"
import { placeIn } from "../../../../errors/frames.js"
import {
  SectionTimeoutError,
  WorkerGroupStartupTimeoutError,
  WorkerHealthCheckTimeoutError
} from "../../../../errors/worker.js"
import { worldGroup } from "../../../../services/protocol/collective.js"
import type { Settings } from "../../../../services/Settings.js"
import type { Inspected } from "../../../../services/WorkerGroup.js"
import { living, rankNumbers, shareStacks } from "../../engine/ranks.js"
import type { MakeRule, RankState, Watch } from "../../engine/rule.js"

/**
 * Calls `onLate` with the ranks whose `since` is `limit` old; undefined exempts a rank. It wakes only when a rank could
 * be late, so the ranks' signs of life cost it nothing.
 */
const keepDeadline = (
  watch: Watch,
  key: string,
  limit: Duration.Duration,
  since: (rank: RankState) => number | undefined,
  onLate: (ranks: ReadonlyArray<number>, elapsed: Duration.Duration) => Effect.Effect<void>
): void => {
  const millis = Duration.toMillis(limit)
  const check: Effect.Effect<void> = Effect.suspend(() => {
    const now = watch.now()
    const late: Array<number> = []
    let oldestLate = now
    let oldestInTime = now
    for (const rank of living(watch.ranks)) {
      const time = since(rank) ?? now
      if (time + millis > now) oldestInTime = Math.min(oldestInTime, time)
      else {
        late.push(rank.rank)
        oldestLate = Math.min(oldestLate, time)
      }
    }
    watch.alarm(key, Math.max(oldestInTime + millis, now + 1), check)
    return late.length === 0 ? Effect.void : onLate(late, Duration.millis(Math.round(now - oldestLate)))
  })
  watch.alarm(key, watch.now() + millis, check)
}

const describeStates = (ranks: ReadonlyArray<number>, seen: ReadonlyArray<Inspected>): string | undefined => {
  const inState = (state: Inspected["state"]) =>
    seen.filter((one) => one.state === state && ranks.includes(one.rank)).map(({ rank }) => rank)
  const [stopped, stuck] = [inState("stopped"), inState("uninterruptible")]
  if (stopped.length > 0) return `${ranksThat(stopped, "is", "are")} stopped by a signal`
  return stuck.length > 0 ? `${ranksThat(stuck, "is", "are")} stuck in the kernel, as on a disk or a driver` : undefined
}

/** Where the ranks are, if that is one place. */
const describePlace = (ranks: ReadonlyArray<number>, seen: ReadonlyArray<Inspected>): string | undefined => {
  const [place, ...others] = new Set(
    seen.filter(({ rank }) => ranks.includes(rank)).map(({ stack }) => placeIn(stack ?? ""))
  )
  return place !== undefined && others.length === 0 ? `in ${place}` : undefined
}

/** Ranks that stop at one place do so moments apart. Those that are nearly as late, with an equal stack, count too. */
const failSilent =
  (
    watch: Watch,
    check: WorkerHealthCheckTimeoutError["check"],
    timeout: Duration.Duration,
    since: (rank: RankState) => number | undefined
  ) =>
  (late: ReadonlyArray<number>, elapsed: Duration.Duration) => {
    const halfway = watch.now() - Duration.toMillis(timeout) / 2
    const nearly = new Set(rankNumbers(living(watch.ranks).filter((rank) => (since(rank) ?? watch.now()) <= halfway)))
    const withStacks = (seen: ReadonlyArray<Inspected>) => {
      const shared = shareStacks(seen).filter(({ ranks }) => ranks.some((rank) => late.includes(rank)))
      const alike = shared.flatMap(({ ranks }) => ranks.filter((rank) => nearly.has(rank)))
      const ranks = [...new Set([...late, ...alike])].sort((a, b) => a - b)
      const hint = describeStates(ranks, seen) ?? describePlace(ranks, seen)
      return new WorkerHealthCheckTimeoutError({ ranks, check, elapsed, timeout, hint })
    }
    return watch.fail(withStacks([]), { withStacks })
  }

/** Ranks that have to say so must be ready in time. */
export const startup: MakeRule = (watch) =>
  Effect.sync(() => {
    const timeout = watch.settings.startupTimeout
    const check = Effect.suspend(() => {
      const late = living(watch.ranks).filter((rank) => rank.started?.mustBeReady && !rank.ready)
      if (late.length === 0) return Effect.void
      const ranks = rankNumbers(late)
      const likelyCauses = late.some((rank) => rank.client === undefined && rank.started?.pid !== undefined)
        ? ["the worker's module never calls runWorker", "its imports are slow or stuck"]
        : ["the worker's set-up is slow or stuck", "it never says that it is ready"]
      const missing = `${ranksThat(ranks, "is", "are")} not ready`
      const numWorkers = watch.ranks.length
      const error = new WorkerGroupStartupTimeoutError({
        ranks,
        phase: "startup",
        numWorkers,
        missing,
        likelyCauses,
        timeout
      })
      return watch.fail(error, { withStacks: () => error })
    })
    watch.alarm("startup", Duration.toMillis(timeout), check)
    return {}
  })

/** The milliseconds between a process's heartbeats: four fit into every limit that they bear on. */
export const heartbeatOf = (settings: Settings): number => {
  const { collectiveTimeout, hangWarn, healthCheckTimeout, initTimeout, monitorInterval, progressTimeout } = settings
  const limits = [collectiveTimeout, hangWarn, healthCheckTimeout, initTimeout, progressTimeout]
  return Math.min(Duration.toMillis(monitorInterval), ...limits.map((limit) => Duration.toMillis(limit) / 4))
}

/** Python ends the probe's thread before it frees a large model, or closes a device. */
const exitMillis = 60_000

/** Ranks with a connection must give signs of life. */
export const liveness: MakeRule = (watch) =>
  Effect.sync(() => {
    const { hangWarn, healthCheckTimeout } = watch.settings
    const warnedAt = new Map<number, number>()
    const joined = new Map<number, number>()
    const excusedUntil = new Map<number, number>()
    /** Their silence is Regroup's own doing. */
    const reading = new Set<number>()
    let watching = false

    const since = ({ client, heardAt, rank, sections }: RankState) =>
      client === undefined || sections > 0 || reading.has(rank)
        ? undefined
        : Math.max(heardAt, excusedUntil.get(rank) ?? 0)

    /** One warning for each silence. */
    const sinceUnwarned = (rank: RankState) =>
      (warnedAt.get(rank.rank) ?? -1) >= rank.heardAt ? undefined : since(rank)

    /** It counts the time that was excused too. */
    const silenceOf = (ranks: ReadonlyArray<number>) => {
      const heardAt = ranks.reduce((first, rank) => Math.min(first, watch.ranks[rank]?.heardAt ?? first), watch.now())
      return Duration.millis(Math.round(watch.now() - heardAt))
    }

    const fail = (ranks: ReadonlyArray<number>) =>
      failSilent(watch, "liveness", healthCheckTimeout, since)(ranks, silenceOf(ranks))

    const warn = (ranks: ReadonlyArray<number>) => {
      const elapsed = silenceOf(ranks)
      for (const rank of ranks) warnedAt.set(rank, watch.now())
      return watch.inspect(ranks, (seen) => {
        const silence = `${ranksThat(ranks, "has", "have")} shown no sign of life for ${formatDuration(elapsed)}`
        const message = [silence, describeStates(ranks, seen)].filter(Boolean).join("; ")
        const attempt = watch.attempt.number
        return watch.record({
          _tag: "Notice",
          level: "warning",
          topic: "silence",
          message,
          attempt,
          ranks,
          stacks: shareStacks(seen)
        })
      })
    }

    /** The excuse is for a process that is busy ending. It does not cover one that is seen stopped for the whole limit. */
    const lookIfStopped = (state: RankState, stoppedAt?: number): void => {
      const { rank } = state
      const limit = Duration.toMillis(healthCheckTimeout)
      const again = (at?: number) => Effect.sync(() => lookIfStopped(state, at))
      const look = Effect.suspend(() => {
        const now = watch.now()
        if (now >= (excusedUntil.get(rank) ?? 0) || state.client === undefined) return Effect.void
        // A wrapper may live on, and speak for the rank.
        if (state.sections > 0 || now - state.heardAt < limit / 2) return again()
        return watch.inspect([rank], ([seen]) => {
          if (seen?.state !== "stopped") return again()
          return now - (stoppedAt ?? now) >= limit ? fail([rank]) : again(stoppedAt ?? now)
        })
      })
      watch.alarm(`exiting ${rank}`, watch.now() + limit / 4, look)
    }

    return {
      said: {
        Hello: ({ pid }, { rank }) => {
          excusedUntil.delete(rank)
          // A fiber lives as long as its supervisor does, so it is asked for heartbeats only to meet a deadline.
          const every = pid === undefined ? Duration.toMillis(healthCheckTimeout) / 4 : heartbeatOf(watch.settings)
          if (!watching) {
            watching = true
            keepDeadline(watch, "liveness", healthCheckTimeout, since, fail)
            if (pid !== undefined) keepDeadline(watch, "silence", hangWarn, sinceUnwarned, warn)
          }
          const heartbeat = Number.isFinite(every) ? Duration.millis(Math.max(10, every)) : null
          return watch.send([rank], {
            _tag: "Welcome",
            worldSize: watch.ranks.length,
            heartbeat,
            rounds: joined.get(rank)
          })
        },
        Position: (position, { rank }) =>
          Effect.sync(() => void (position.reading ? reading.add(rank) : reading.delete(rank))),
        Exiting: (_, from) =>
          Effect.sync(() => {
            excusedUntil.set(from.rank, watch.now() + exitMillis)
            lookIfStopped(from)
          }),
        Join: ({ group, round }, { rank }) => Effect.sync(() => void (group === worldGroup && joined.set(rank, round)))
      }
    }
  })

/** Ready ranks must get on with their work. One that waits for others is not at fault. */
export const progress: MakeRule = (watch) =>
  Effect.sync(() => {
    const timeout = watch.settings.progressTimeout
    const reportedAt = new Map<number, number>()
    const note = (_: unknown, { rank }: RankState) => Effect.sync(() => void reportedAt.set(rank, watch.now()))
    const since = (rank: RankState) => (reportedAt.has(rank.rank) && !rank.done ? watch.progressAt(rank) : undefined)
    keepDeadline(watch, "progress", timeout, since, failSilent(watch, "progress", timeout, since))
    const excuse = (_: unknown, { rank }: RankState) =>
      Effect.sync(() => void (reportedAt.has(rank) && reportedAt.set(rank, watch.now() + exitMillis)))
    return { said: { Ready: note, Report: note, Exiting: excuse }, progressAt: ({ rank }) => reportedAt.get(rank) ?? 0 }
  })

/** Some rank must print. The deadline is on the whole group, since in most jobs one rank does the printing. */
export const output: MakeRule = (watch) =>
  Effect.sync(() => {
    const timeout = watch.settings.outputTimeout
    let printedAt = 0
    const since = (rank: RankState) => (rank.sections > 0 ? undefined : Math.max(printedAt, rank.leftSectionAt))
    const onLate = (ranks: ReadonlyArray<number>, elapsed: Duration.Duration) =>
      ranks.length < living(watch.ranks).length
        ? Effect.void
        : failSilent(watch, "output", timeout, since)(ranks, elapsed)
    keepDeadline(watch, "output", timeout, since, onLate)
    return {
      on: {
        Printed: () =>
          Effect.sync(() => {
            printedAt = watch.now()
          })
      }
    }
  })

/** A declared section must end within its own timeout. */
export const sections: MakeRule = (watch) =>
  Effect.succeed({
    said: {
      EnterSection: ({ id, name, timeout }, from) =>
        Effect.sync(() => {
          if (timeout === null) return
          const enteredAt = watch.now()
          const overrun = Effect.suspend(() => {
            if (from.sections === 0) return Effect.void
            const elapsed = Duration.millis(Math.round(watch.now() - enteredAt))
            const error = new SectionTimeoutError({ ranks: [from.rank], section: name, elapsed, timeout })
            return watch.fail(error, { withStacks: () => error })
          })
          watch.alarm(`section ${from.rank} ${id}`, enteredAt + Duration.toMillis(timeout), overrun)
        }),
      LeaveSection: ({ id }, { rank }) => Effect.sync(() => watch.cancel(`section ${rank} ${id}`))
    }
  })
