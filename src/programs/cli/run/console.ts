/** The journal as the console shows it: notices, a line or two for each restart, and the verdict last. */
import * as Duration from "effect/Duration"
import { formatDuration, formatRanks, plural } from "../../../errors/format.js"
import type { JobError } from "../../../errors/job.js"
import { describeGoodput, goodputOf } from "../../../layers/journal/goodput.js"
import { Timeline } from "../../../layers/journal/timeline.js"
import type { Verdict } from "../../../services/Attempt.js"
import type { JournalEntry } from "../../../services/Journal.js"
import type { JobSettings } from "../../../services/Settings.js"
import { type Paint, safeLine, safeText } from "../../views/terminal.js"
import { displayPath, logsOf, renderCause, renderFailure, renderNotes, renderStacks } from "../../views/verdict.js"

type Entry<Tag> = Extract<JournalEntry, { _tag: Tag }>
type Lines = ReadonlyArray<string>

const maxNoticeLength = 4000

export const warning = (message: string, paint: Paint): string =>
  `regroup: ${paint("yellow", "warning:")} ${safeText(message.slice(0, maxNoticeLength))}`

export class ConsoleView {
  /** This job's attempts so far; earlier jobs in the folder do not count. */
  private attempts = 0
  private readonly timeline = new Timeline()
  private restarts = 0
  private ended = false
  private nodes: Entry<"AttemptStarted">["nodes"] = []
  private readonly ownRanks = new Set<number>()
  private last: Entry<"AttemptDecided"> | undefined
  private diverged: string | undefined
  /** Whether this is the one node that tells the outside of the job's end. */
  speaksOfEnd = false

  constructor(
    private readonly job: { readonly settings: JobSettings; readonly runDir: string; readonly severalNodes: boolean },
    private readonly paint: Paint
  ) {}

  /** The lines that an entry adds to the console. */
  show(entry: JournalEntry): Lines {
    this.timeline.apply(entry)
    switch (entry._tag) {
      case "AttemptStarted":
        return this.started(entry)
      case "RankStarted":
        this.ownRanks.add(entry.rank)
        return []
      case "AttemptDecided":
        this.last = entry
        return this.decided(entry.attempt, entry.verdict)
      case "AttemptEnded":
        this.ended = true
        return []
      case "LossDiverged":
      case "LossRecovered":
        this.diverged = entry._tag === "LossDiverged" ? safeLine(entry.summary) : undefined
        return []
      case "JobEnded":
        this.speaksOfEnd = !entry.echo
        return []
      case "Notice": {
        const { level, message, ranks = [], stacks = [] } = entry
        const line =
          level === "warning" ? warning(message, this.paint) : `regroup: ${safeLine(message, maxNoticeLength)}`
        return [line, ...renderStacks(stacks, ranks)]
      }
      case "CheckpointResumed":
        return [`regroup: resuming from the checkpoint of step ${entry.step}`]
      case "SnapshotResumed":
        return [`regroup: resuming from the snapshot of step ${entry.step}, in memory`]
      case "CheckpointSkipped":
        return [warning(`skipping the checkpoint in ${displayPath(entry.path)}: ${entry.reason}`, this.paint)]
      case "CheckpointSetAside": {
        const checkpoint = `the checkpoint of step ${entry.step}`
        const why = entry.diverged
          ? `${checkpoint} may hold the diverged weights`
          : `${plural(entry.failures, "attempt")} in a row failed from ${checkpoint}`
        return [warning(`${why}, so it was set aside in ${displayPath(entry.path)}`, this.paint)]
      }
      default:
        return []
    }
  }

  /** What the restarts cost, if there were any. The other nodes have not seen all the ranks. */
  goodput(): Lines {
    return this.attempts > 1 && this.speaksOfEnd ? [`regroup: ${describeGoodput(goodputOf(this.timeline))}`] : []
  }

  /** The cause in brief, while the last attempt's workers are slow to stop. */
  stillStopping(): Lines {
    const outcome = this.last?.verdict.outcome
    if (this.ended || this.last === undefined || outcome?._tag !== "Failed") return []
    const { shutdownTimeout } = this.job.settings
    const limit = Duration.isFinite(shutdownTimeout) ? `for up to ${formatDuration(shutdownTimeout)}` : "with no limit"
    return [
      this.failed(this.last.attempt, outcome.error),
      `regroup: waiting for the ranks to stop, ${limit}: see --shutdown-timeout`
    ]
  }

  /** What is said last. A job that simply succeeded says nothing. */
  verdict(error: JobError | undefined): Lines {
    const folder = displayPath(this.job.runDir)
    const after = this.when()
    if (error === undefined && this.diverged !== undefined) {
      return [`regroup: ${this.paint("yellow", `the job succeeded${after}, but ${this.diverged}.`)} Logs: ${folder}`]
    }
    if (error === undefined) {
      return this.attempts > 1 ? [`regroup: ${this.paint("green", `the job succeeded${after}.`)} Logs: ${folder}`] : []
    }
    const outcome = this.last?.verdict.restartAfter === null ? this.last.verdict.outcome : undefined
    if (error._tag === "JobInterruptedError") {
      const hung =
        outcome?._tag === "Interrupted" && outcome.hang ? `, and was hung: ${safeLine(outcome.hang, 600)}` : ""
      const diverged = this.diverged === undefined ? "" : `; ${this.diverged}`
      return [`regroup: ${renderCause(error)}${hung}${diverged}. Logs: ${folder}`]
    }
    const failed = outcome?._tag === "Failed" ? outcome : undefined
    const why = failed?.retry === "never" ? "; it is not restarted for this" : "; no restart is left"
    const title = this.hasLeftFor(error)
      ? `this node has left the job (${error._tag})`
      : `the job failed${after}${failed && this.job.settings.restart !== 0 ? why : ""} (${error._tag})`
    const logs = failed && this.last ? this.logs(this.last.attempt, error) : this.job.runDir
    return [`regroup: ${this.paint("red", title)}`, ...renderFailure({ ...failed, error }, logs, this.paint)]
  }

  /** The job was to restart after this error, and so goes on without this node. */
  private hasLeftFor({ message }: JobError): boolean {
    const { outcome, restartAfter = null } = this.last?.verdict ?? {}
    return (
      this.job.severalNodes && restartAfter !== null && outcome?._tag === "Failed" && outcome.error.message === message
    )
  }

  /** Nodes may have seen different numbers of restarts, but they agree on the attempt. */
  private when(): string {
    if (!this.job.severalNodes) return this.attempts > 1 ? ` after ${plural(this.attempts - 1, "restart")}` : ""
    return this.last?.verdict.restartAfter === null && this.last.attempt > 0 ? ` in attempt ${this.last.attempt}` : ""
  }

  /** A rank's own folder is named only on its node: the nodes may not share the run folder. */
  private logs(attempt: number, { ranks: [rank] }: JobError): string {
    if (this.ownRanks.size === 0) return this.job.runDir
    return logsOf(this.job.runDir, attempt, rank !== undefined && this.ownRanks.has(rank) ? rank : undefined)
  }

  private started({ attempt, nodes, worldSize }: Entry<"AttemptStarted">): Lines {
    const resumed = this.attempts === 0 && attempt > 0
    const wasSpread = this.nodes.length > 1
    this.attempts++
    this.ended = false
    this.diverged = undefined
    this.nodes = nodes
    this.ownRanks.clear()
    if (nodes.length > 1 || wasSpread) {
      return [`regroup: attempt ${attempt} starts with ${plural(worldSize, "rank")} on ${plural(nodes.length, "node")}`]
    }
    return resumed ? [`regroup: resuming ${displayPath(this.job.runDir)} with attempt ${attempt}`] : []
  }

  private decided(attempt: number, { outcome, restartAfter }: Verdict): Lines {
    if (restartAfter === null) return []
    if (outcome._tag === "Resized") return [`regroup: regrouping: ${safeLine(outcome.reason, maxNoticeLength)}`]
    if (outcome._tag !== "Failed") return []
    const when = Duration.isZero(restartAfter) ? "now" : `in ${formatDuration(restartAfter)}`
    const casualties =
      outcome.casualties.length === 0 ? "" : ` Casualties: ${safeLine(formatRanks(outcome.casualties), 80)}.`
    const logs = displayPath(this.logs(attempt, outcome.error))
    return [
      this.failed(attempt, outcome.error),
      ...renderNotes(outcome.notes),
      `regroup: restarting ${when} (${outcome.retry === "free" ? "no restart is spent" : this.countRestart()}).${casualties} Logs: ${logs}`
    ]
  }

  private failed(attempt: number, error: JobError): string {
    return `regroup: ${this.paint("yellow", `attempt ${attempt} failed:`)} ${renderCause(error)}`
  }

  private countRestart(): string {
    const { restart: maxRestarts, restartWindow } = this.job.settings
    // A node that joined late has not seen every restart.
    if (this.job.severalNodes) return "a restart is spent"
    this.restarts++
    // Under a window the count may pass the limit.
    const counted = maxRestarts >= 0 && !Duration.isFinite(restartWindow)
    return counted ? `restart ${this.restarts} of ${maxRestarts}` : `restart ${this.restarts}`
  }
}
