import { createHash } from "node:crypto"
import { createReadStream, statSync } from "node:fs"
import { join } from "node:path"
import * as NodeStream from "@effect/platform-node/NodeStream"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import * as Stream from "effect/Stream"
import { CommandFailed } from "../exit.js"
import { fillIn, type JobCommand, placeholder } from "./command.js"
import { describeOutcome, type Fault, type Problem } from "./faults.js"
import { cannot, type Subject, startSubject } from "./subject.js"
import { awaitRunning, checkLeaks, maxFailedStarts, runTrial, type Timeouts, type Trial, timedOut } from "./trial.js"

/* A campaign is one run of `regroup chaos`: as many jobs, one after another, as it takes to inject its faults. */

export interface Campaign extends Timeouts {
  readonly command: JobCommand
  readonly faults: ReadonlyArray<Fault>
  readonly folder: string
  /** A file that the job writes. With faults it must come out the same as without. */
  readonly compare: string | undefined
  readonly onTrial: (trial: Trial, index: number) => Effect.Effect<void>
  readonly onJob: (job: JobReport) => Effect.Effect<void>
}

export interface JobReport {
  readonly runDir: string
  readonly faults: number
  /** Null if nothing was compared. */
  readonly sameOutput: boolean | null
  /** The problems that belong to the job as a whole, not to one fault. */
  readonly problems: ReadonlyArray<Problem>
}

interface Reference {
  readonly digest: string
  readonly took: Duration.Duration
}

/** A job that ends before its first fault is tried again this often, each time with a quarter of the delay. */
const maxIdleJobs = 4

const changedAt = (file: string) => Either.getOrUndefined(Either.try(() => statSync(file, { bigint: true }).ctimeNs))

/** Gives an effect that hashes the file if it was written after this call. An earlier job's file proves nothing. */
const watchFile = (file: string) => {
  const before = changedAt(file)
  return Effect.suspend(() =>
    [before, undefined].includes(changedAt(file))
      ? Effect.succeed(undefined)
      : NodeStream.fromReadable(() => createReadStream(file), cannot).pipe(
          Stream.runFold(createHash("sha256"), (hash, bytes) => hash.update(bytes)),
          Effect.map((hash) => hash.digest("hex"))
        )
  )
}

const runUndisturbed = Effect.fnUntraced(function* ({ command, folder }: Campaign, name: string) {
  const subject = yield* startSubject(command, join(folder, "undisturbed"), [])
  const file = fillIn(name, subject.out)
  const written = watchFile(file)
  const [took, status] = yield* Effect.timed(subject.exit(Duration.infinity))
  if (status !== 0) return yield* cannot(`the undisturbed job exited with status ${status}. See ${subject.log}`)
  const digest = yield* written
  if (digest === undefined) return yield* new CommandFailed({ status: 2, message: `the job did not write ${file}` })
  const reference: Reference = { digest, took }
  return reference
}, Effect.scoped)

/** Injects faults for as long as the job lasts. `stuck` says that the job did not start, or did not recover. */
const injectFaults = Effect.fnUntraced(function* (
  campaign: Campaign,
  subject: Subject,
  trials: Array<Trial>,
  speedup: number
) {
  const started = yield* awaitRunning(subject, campaign, -1)
  if (Either.isLeft(started)) return { stuck: true, problems: [started.left] }
  let { attempt } = started.right
  for (const fault of campaign.faults.slice(trials.length)) {
    const over = yield* subject.until(Duration.unsafeDivide(fault.delay, speedup), () => attempt.decided)
    const injected = over ? undefined : yield* runTrial(subject, attempt, fault, campaign)
    if (injected === undefined) break
    yield* campaign.onTrial(injected.trial, trials.length)
    trials.push(injected.trial)
    if (injected.next === undefined) return { stuck: true, problems: [] }
    attempt = injected.next
  }
  return { stuck: false, problems: [] }
})

const failuresWithoutFault = (subject: Subject, trials: ReadonlyArray<Trial>): Array<Problem> =>
  subject.attempts
    .flatMap(({ decided, number }) =>
      decided?.outcome._tag === "Failed" &&
      !trials.some(({ attempt, verdict }) => attempt === number && verdict !== null)
        ? {
            kind: "failure" as const,
            message: `attempt ${number} failed with no fault: ${describeOutcome(decided.outcome)}`
          }
        : []
    )
    // A job that cannot start fails again and again in the same way.
    .slice(0, maxFailedStarts)

const runJob = Effect.fnUntraced(function* (
  campaign: Campaign,
  reference: Reference | undefined,
  trials: Array<Trial>,
  { speedup, name }: { readonly name: string; readonly speedup: number }
) {
  const subject = yield* startSubject(campaign.command, join(campaign.folder, name), campaign.faults)
  const file = campaign.compare === undefined ? undefined : fillIn(campaign.compare, subject.out)
  const written = file === undefined ? undefined : watchFile(file)
  const before = trials.length
  const disturbed = yield* injectFaults(campaign, subject, trials, speedup)
  const problems = [...disturbed.problems]
  let sameOutput: boolean | null = null

  if (!disturbed.stuck) {
    // With no output to wait for, a job that would train for days is stopped after its last fault.
    const hasSucceeded = () => subject.attempts.at(-1)?.decided?.outcome._tag === "Succeeded"
    const stopped = reference === undefined && !hasSucceeded() && subject.signalSupervisors("SIGTERM")
    const limit = Duration.sum(campaign.timeout, Duration.times(reference?.took ?? 0, 3))
    const status = yield* subject.exit(limit)
    const succeeded = hasSucceeded()
    if (status === undefined || !(succeeded || stopped))
      problems.push(timedOut(subject, "the job did not finish", limit))
    if (status !== undefined) problems.push(...(yield* checkLeaks(subject)))
    if (reference && written && succeeded) {
      const digest = yield* written
      sameOutput = digest === reference.digest
      const message =
        digest === undefined ? `the job did not write ${file}` : `${file} differs from the undisturbed job's`
      if (!sameOutput) problems.push({ kind: "output", message })
    }
  }
  const own = trials.slice(before)
  problems.push(...failuresWithoutFault(subject, own))
  const report: JobReport = { runDir: subject.runDir, faults: own.length, sameOutput, problems }
  return report
}, Effect.scoped)

/** Runs as many jobs as it takes to inject every fault. It gives up if jobs end or fail before any fault. */
export const runCampaign = Effect.fnUntraced(function* (campaign: Campaign) {
  const reference = campaign.compare === undefined ? undefined : yield* runUndisturbed(campaign, campaign.compare)
  const trials: Array<Trial> = []
  const jobs: Array<JobReport> = []
  for (let idle = 0; trials.length < campaign.faults.length; ) {
    const ran = yield* runJob(campaign, reference, trials, { name: `job_${jobs.length}`, speedup: 4 ** idle })
    idle = ran.faults === 0 ? idle + 1 : 0
    const message = `${idle} jobs in a row ended before a fault. Make the job longer; if it resumes from files of its own, put them under ${placeholder}; if it uses no collective, give --ready-after`
    const job =
      idle < maxIdleJobs ? ran : { ...ran, problems: [...ran.problems, { kind: "failure" as const, message }] }
    yield* campaign.onJob(job)
    jobs.push(job)
    if (job.faults === 0 && job.problems.length > 0 && (jobs.length === 1 || idle > 1)) break
  }
  return { trials, jobs }
})
