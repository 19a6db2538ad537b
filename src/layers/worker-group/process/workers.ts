import { rmSync } from "node:fs"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Fiber from "effect/Fiber"
import * as Mailbox from "effect/Mailbox"
import * as Option from "effect/Option"
import * as Stream from "effect/Stream"
import { formatDuration, ranksThat } from "../../../errors/format.js"
import type { Attempt, Verdict } from "../../../services/Attempt.js"
import { defaultSettings } from "../../../services/Settings.js"
import type { Requests } from "../../../services/Shutdown.js"
import type { LocalWorkers, WorkerEvent } from "../../../services/WorkerGroup.js"
import { outOfMemoryKills } from "../../platform/cgroup.js"
import { isSignal, signal } from "../../platform/signals.js"
import { describeSurvivors, tearDown } from "../cleanup/teardown.js"
import type { Tracker } from "../cleanup/tracker.js"
import { gatherEvidence, readErrorFile } from "../diagnostics/evidence.js"
import { answerStackRequests } from "../diagnostics/stackRequests.js"
import { captureOutput, endOpenLine } from "../output/capture.js"
import type { OpenLines } from "../output/lines.js"
import type { Logs, WarnOnce } from "../output/logs.js"
import { isTelemetry, makeTelemetry } from "../output/telemetry.js"
import { rankFiles } from "../spec/environment.js"
import type { Launcher, ProcessHost, RankProcess, RankSpec } from "../spec/launcher.js"
import type { ProcessOptions } from "../spec/options.js"
import { startupFailure } from "../spec/startupFailure.js"
import type { Control, Links } from "./control.js"
import { untilJoining, watchIdlers } from "./idleProcesses.js"
import { inspect } from "./inspect.js"
import { notePython } from "./pythonProcess.js"
import { type Rank, saveStack } from "./rank.js"
import { measureMemory } from "./usage.js"
import { versionMismatch } from "./versions.js"

const innerLauncher =
  "a rank is another launcher. Its children are unwatched: their hangs go unseen, and their restarts are cold. Run a tool that calls torchrun as `regroup wrap [options] -- COMMAND`, or give regroup the training script itself"

/** What outlives an attempt. */
export interface Job {
  readonly options: ProcessOptions
  /** The package's own, unless it is bundled into an application. */
  readonly version: string | undefined
  readonly host: ProcessHost
  readonly tracker: Tracker
  readonly control: Control
  readonly launcher: Launcher
  readonly shutdown: Requests
  readonly warn: (topic: string, message: string) => Effect.Effect<void>
  readonly warnOnce: WarnOnce
  readonly lines: OpenLines | undefined
  /** Set if the job has a run folder. */
  readonly logs: Logs | undefined
  /** Runs an effect from one of Node's callbacks, until the job ends at the latest. */
  readonly fork: (effect: Effect.Effect<void>) => void
}

const printedMillis = 250

/**
 * How long a rank that is on its way out may take before it is signalled. After an uncaught exception, exit handlers
 * may be saving or uploading. It is at most half the grace period, as a stray thread keeps Python alive for ever.
 */
const exitMillis = { raised: 10_000, other: 2000 }

/** Calls `action` at once. Further calls within `millis` become one, at the end of that time. */
const throttled = (fork: Job["fork"], millis: number, action: () => void) => {
  let [running, due] = [false, false]
  const run = Effect.gen(function* () {
    while (due) {
      due = false
      action()
      yield* Effect.sleep(millis)
    }
    running = false
  })
  return () => {
    due = true
    if (running) return
    running = true
    fork(Effect.interruptible(run))
  }
}

const reasonOf = (outcome: Verdict["outcome"] | undefined): string => {
  switch (outcome?._tag) {
    case "Failed":
      return outcome.error.message
    case "Resized":
      return outcome.reason
    case "Interrupted":
      return `the job was stopped by ${outcome.signal}`
    default:
      return "the job has ended"
  }
}

const stopRanks = Effect.fn("WorkerGroup.stop")(function* (
  job: Job,
  ranks: ReadonlyArray<Rank>,
  links: Links | undefined,
  verdict: Verdict | undefined,
  grace: Duration.DurationInput
) {
  const outcome = verdict?.outcome
  const graceOver = yield* Effect.fork(Effect.raceFirst(Effect.sleep(grace), job.shutdown.hurried))
  links?.stopWaiting()
  links?.send(
    ranks.map(({ rank }) => rank),
    { _tag: "Teardown", reason: reasonOf(outcome) }
  )
  if (verdict && job.launcher.decided) yield* job.launcher.decided(verdict)

  const kept = new Set<Rank>()
  const candidates = verdict?.restartAfter ? ranks.filter(({ exited, process }) => !exited && process.survives) : []
  if (verdict && candidates.length > 0) {
    const ask = (rank: Rank) =>
      Effect.map(rank.process.survives?.(verdict) ?? Effect.succeed(false), (stays) => stays && kept.add(rank))
    yield* Effect.raceFirst(Effect.forEach(candidates, ask, { concurrency: "unbounded" }), Fiber.await(graceOver))
  }

  const doomed = ranks.filter((rank) => !kept.has(rank))
  // A casualty that has noticed the failure is stopped like one that has not: the restart does not wait for it.
  const casualties = new Set(outcome?._tag === "Failed" ? outcome.casualties : [])
  const leaving = doomed.filter(({ leaving, rank }) => leaving && !casualties.has(rank) && signal(leaving, 0))
  const patience = Effect.gen(function* () {
    const most = leaving.some(({ raised }) => raised) ? exitMillis.raised : exitMillis.other
    const stuck = (rank: Rank) =>
      Effect.raceFirst(links === undefined ? Effect.never : untilJoining(links, rank), rank.process.exit)
    const [waited] = yield* Effect.forEach(leaving, stuck, { concurrency: "unbounded" }).pipe(
      Effect.timeoutOption(Math.min(most, Duration.toMillis(grace) / 2)),
      Effect.timed
    )
    const millis = Math.round(Duration.toMillis(waited) / 100) * 100
    const late = leaving
      .filter(({ exited, process, raised }) => raised && !exited && signal(process.pid, 0))
      .map(({ rank }) => rank)
    if (late.length === 0) return
    const state = `${ranksThat(late, "was", "were")} still in exit handlers, or waiting for threads`
    yield* job.warn("teardown", `${state}, ${formatDuration(millis)} after the exception, and must now stop`)
  })
  const idlers =
    outcome?._tag === "Failed" && links !== undefined
      ? Effect.raceFirst(watchIdlers(job.tracker, doomed, links, outcome), Effect.as(Fiber.await(graceOver), undefined))
      : Effect.succeed(undefined)
  const survivors = yield* tearDown(job.tracker, {
    signal: outcome?._tag === "Interrupted" && isSignal(outcome.signal) ? outcome.signal : "SIGTERM",
    graceOver: Effect.asVoid(Fiber.await(graceOver)),
    ranks: doomed.map(({ process }) => process),
    trapping: new Set(doomed.flatMap(({ trapping }) => trapping ?? [])),
    leaving: leaving.map(({ process }) => process),
    patience,
    killIdlers: yield* idlers
  })

  for (const { output } of ranks) output.drain()
  for (const { output } of ranks) output.close()
  endOpenLine()
  if (survivors.length > 0) yield* job.warn("teardown", describeSurvivors(survivors))
  else for (const { process } of doomed) job.host.takeBack(process.pipes)
})

/** Starts this node's ranks for one attempt, and turns what they do into events. */
export const startWorkers = Effect.fnUntraced(function* (job: Job, attempt: Attempt, specs: ReadonlyArray<RankSpec>) {
  const { options } = job
  const scope = yield* Effect.scope
  const events = yield* Mailbox.make<WorkerEvent>()
  const emit = (event: WorkerEvent) => void events.unsafeOffer(event)
  const aside = (effect: Effect.Effect<unknown>) => Effect.forkIn(Effect.interruptible(effect), scope)
  const ranks = new Map<number, Rank>()
  const killsBefore = outOfMemoryKills()
  const telemetry = options.telemetry === false ? undefined : yield* makeTelemetry(attempt.number)
  let links: Links | undefined

  // Before the ranks start: subscribing takes some turns, and a quick rank would miss a signal meanwhile.
  const allStarted = yield* Effect.makeLatch()
  const forward = Effect.fnUntraced(function* (name: NodeJS.Signals) {
    if (ranks.size > 0) yield* allStarted.await
    for (const { exited, process } of ranks.values()) if (!exited) signal(process.pid, name)
  })
  yield* aside(Stream.runForEach(job.shutdown.forwarded, forward))

  // Teardown has a fiber of its own, so that an interrupt cannot cut it short and a second call waits for the first.
  let stopping: Fiber.Fiber<void> | undefined
  const stop = (verdict: Verdict | undefined, grace: Duration.DurationInput) =>
    Effect.gen(function* () {
      const teardown = Effect.interruptible(stopRanks(job, [...ranks.values()], links, verdict, grace))
      stopping ??= yield* Effect.forkDaemon(teardown)
      yield* Fiber.join(stopping)
    }).pipe(Effect.uninterruptible)
  const stopUnasked = stop(undefined, options.grace ?? defaultSettings.shutdownTimeout)

  const enrol = (spec: RankSpec, process: RankProcess) => {
    const { rank } = spec
    const { onTrial, pid, warm } = process
    const files = rankFiles(options, job.host.folder, attempt.number, rank)
    const onOutput = throttled(
      job.fork,
      printedMillis,
      () => ranks.get(rank)?.exited || emit({ _tag: "Printed", rank })
    )
    const output = captureOutput(process.pipes, {
      options,
      spec,
      attempt: attempt.number,
      folder: files.folder,
      lines: job.lines,
      logs: job.logs,
      onHold: (held) => emit({ _tag: "HeldUp", rank, held }),
      warn: job.warnOnce,
      onOutput
    })
    job.tracker.adopt(process)
    const unheard = { listeners: new Set<never>(), pythons: new Map(), leaving: undefined, exited: false }
    ranks.set(rank, { rank, process, files, output, onOutput, ...unheard })
    emit({ _tag: "Started", rank, pid, mustBeReady: options.mustBeReady ?? false, warm, onTrial })
  }

  const launch = job.launcher.start(attempt, specs, (spec, process) =>
    Effect.try({ try: () => enrol(spec, process), catch: startupFailure })
  )
  const listen = job.control({
    attempt: attempt.number,
    ranks: new Set(attempt.ranks),
    said: (from, message, pid) => {
      const rank = ranks.get(from)
      if (rank === undefined) return
      telemetry?.hear(from, message)
      if (isTelemetry(message)) return message._tag === "Log" ? rank.onOutput() : undefined
      if (message._tag === "Raised" || message._tag === "Fail" || message._tag === "Done") {
        rank.leaving = pid ?? rank.process.pid
        rank.raised = message._tag === "Raised"
      }
      if (message._tag === "Ready") job.launcher.ready?.()
      if (message._tag === "SigtermTrapped") rank.trapping = message.fatal ? message.pid : undefined
      const mismatch = job.version && versionMismatch(job.version, from, message)
      if (mismatch) job.warnOnce("version", mismatch)
      if (pid !== undefined) notePython(rank.pythons, pid, message)
      for (const listener of rank.listeners) listener(message, pid)
      emit({ _tag: "Said", rank: from, message })
    },
    disconnected: (rank) => emit({ _tag: "Disconnected", rank }),
    refused: (rank, reason) =>
      job.warnOnce("protocol", `a connection${rank === undefined ? "" : ` of rank ${rank}`} was closed: ${reason}`),
    launching: () => job.warnOnce("launcher", innerLauncher),
    queued: () => Option.getOrElse(events.unsafeSize(), () => 0)
  })
  const connections = yield* Effect.uninterruptibleMask((restore) =>
    Effect.gen(function* () {
      yield* Effect.onError(restore(launch), () => stopUnasked)
      yield* allStarted.open
      links = yield* listen
      yield* Effect.addFinalizer(() => stopUnasked)
      return links
    })
  )

  const reportExit = Effect.fnUntraced(function* (rank: Rank) {
    const status = yield* rank.process.exit
    rank.exited = true
    yield* connections.finish(rank.rank)
    telemetry?.end(rank.rank)
    const tails = rank.output.drain()
    const errorFile = status.code === 0 ? "" : yield* readErrorFile(rank.files, job.logs?.queue)
    const evidence = gatherEvidence(status, rank.files, tails, errorFile)
    if (evidence.stack !== undefined) saveStack(rank, evidence.stack, job.logs)
    yield* Effect.ignore(Effect.try(() => rmSync(rank.files.fault, { force: true })))
    // A shell passes SIGKILL on as 137, and Python as -9, which is 247.
    const killed = status.signal === "SIGKILL" || status.code === 137 || status.code === 247
    const outOfMemory = killed && killsBefore !== undefined && (outOfMemoryKills() ?? 0) > killsBefore
    emit({ _tag: "Exited", rank: rank.rank, ...status, ...evidence, outOfMemory })
  })
  for (const rank of ranks.values()) yield* aside(reportExit(rank))

  yield* aside(measureMemory([...ranks.values()], emit))

  const look = (rank: Rank, last: boolean) =>
    Effect.tap(inspect(rank, connections, last), ({ threads }) => threads && saveStack(rank, threads, job.logs))
  const report = (rank: Rank, last: boolean) => Effect.map(look(rank, last), ({ inspected }) => emit(inspected))
  if (options.runDir !== undefined && job.logs !== undefined) {
    const lookAtAll = Effect.forEach([...ranks.values()], (rank) => look(rank, false), { concurrency: "unbounded" })
    yield* aside(answerStackRequests(job.logs.queue, options.runDir, attempt, lookAtAll))
  }

  const send: Links["send"] = (to, message) => {
    if (message._tag !== "Welcome") return connections.send(to, message)
    for (const rank of to) connections.send([rank], { ...message, telemetry: telemetry?.welcome(rank) })
  }

  const workers: LocalWorkers = {
    events,
    command: (command) =>
      command._tag === "Send"
        ? Effect.sync(() => send(command.ranks, command.message))
        : Effect.forEach(
            command.ranks.flatMap((rank) => ranks.get(rank) ?? []),
            (rank) => aside(report(rank, command.last)),
            { discard: true }
          ),
    stop
  }
  return workers
})
