import * as Effect from "effect/Effect"
import { formatRanks } from "../../../../errors/format.js"
import { framesIn, isUsers } from "../../../../errors/frames.js"
import { caught, innermost } from "../../../../errors/innermost.js"
import type { JobError } from "../../../../errors/job.js"
import { exceptionIn } from "../../../../errors/printed.js"
import { finalWords, hints, isCasualtyText, isControlFlow } from "../../../../errors/signatures.js"
import { isOwnExit, traitsOf } from "../../../../errors/traits.js"
import { UserExceptionWithTraceback } from "../../../../errors/worker.js"
import type { Failed } from "../../../../services/Attempt.js"
import type { RankState } from "../../engine/ranks.js"
import { perAttempt } from "../../engine/rule.js"
import { awaitedDeath, errorOf, originOf, recentDeath } from "./deaths.js"
import { type Evidence, exitCodeOf, ofException } from "./evidence.js"

/**
 * How a failure may follow from an exception. `collective`: a collective went wrong, which any member may have caused.
 * `hang` and `exit` are of the blamed ranks themselves.
 */
type Symptom = "collective" | "hang" | "exit"

const symptomOf = (error: JobError): Symptom | undefined => {
  if ("hint" in error && error.hint === hints.unequalSizes.text) return "collective"
  // A signal finds a rank wherever it happens to be, so what the rank was handling then means nothing.
  if (error._tag === "WorkerExitedError") return isOwnExit(error) ? "exit" : undefined
  if (error._tag === "UserExceptionWithTraceback") {
    const last = error.traceback.slice(error.traceback.lastIndexOf("Traceback (most recent call last)"))
    const inCollective = framesIn(last).some(({ file }) => file.endsWith("/distributed_c10d.py"))
    return inCollective || isCasualtyText(finalWords(error)) ? "collective" : undefined
  }
  const { symptom } = traitsOf(error)
  if (symptom !== "late") return symptom
  return error.ranks.length === 0 ? "collective" : "hang"
}

interface Cause {
  readonly evidence: Evidence
  /** How it led to the symptom, after the rank's name. */
  readonly how: string
}

const handled = (rank: RankState, symptom: Symptom, exitCode: number): Cause | undefined => {
  const handling = rank.handling.suspect
  if (handling === undefined || isControlFlow(handling.summary)) return undefined
  // Packages do much of their work in handlers of their own: on a miss in a cache, or to exit from a bad flag.
  if (symptom !== "collective" && !framesIn(handling.traceback).some(isUsers)) return undefined
  return { evidence: ofException(rank, handling, exitCode, caught), how: "was handling this exception" }
}

const died = (rank: RankState, symptom: Symptom, exitCode: number): Cause | undefined => {
  const child = rank.exit?.code === 1 ? recentDeath(rank, "process") : undefined
  const death = symptom === "exit" ? (recentDeath(rank, "thread") ?? child) : awaitedDeath(rank)
  if (death === undefined) return undefined
  const evidence = ofException(rank, death.exception, exitCode, originOf(death))
  return { evidence, how: `had lost a ${death.kind === "thread" ? "thread" : "child process"} to this exception` }
}

const summaryOf = ({ evidence: { error } }: Cause) => ("summary" in error ? error.summary : undefined)

/** The ranks that have the same exception behind them as the first that has any. */
const causesOf = (error: JobError, ranks: ReadonlyArray<RankState>): ReadonlyArray<Cause> => {
  const symptom = symptomOf(error)
  if (symptom === undefined) return []
  const exitCode = exitCodeOf(error) || 1
  const found = ranks.flatMap((rank) => {
    const cause = handled(rank, symptom, exitCode) ?? died(rank, symptom, exitCode)
    return cause === undefined || cause.evidence.casualty ? [] : [cause]
  })
  const isBlamed = ({ evidence }: Cause) => error.ranks.includes(evidence.rank)
  const first = found.find(isBlamed) ?? (symptom === "collective" ? found[0] : undefined)
  const alike = found.filter((cause) => first !== undefined && summaryOf(cause) === summaryOf(first))
  // An exception that every rank handles, such as a missing checkpoint, does not explain why the ranks differ.
  const parted = symptom === "collective" || (symptom === "hang" && error.ranks.length < ranks.length)
  return parted && alike.length === ranks.length ? [] : alike
}

const sentence = (text: string) => `${text.charAt(0).toUpperCase()}${text.slice(1)}${text.endsWith(".") ? "" : "."}`

/** Errors of a blamed rank that may or may not have to do with its failure. */
const mentions = (error: JobError, rank: RankState): ReadonlyArray<string> => {
  const printed = error._tag === "WorkerExitedError" ? exceptionIn(error.lastOutput) : undefined
  const death = rank.deaths.findLast(({ kind }) => kind === "thread")
  const earlier = death ? errorOf(death, rank.rank) : printed && innermost(printed, rank.rank, "in its output")
  if (earlier === undefined || ("summary" in error && error.summary === earlier.summary)) return []
  return [`Earlier, rank ${rank.rank} had ${earlier.summary.slice(0, 300)} (${earlier.place}).`]
}

const reconsider = (failed: Failed, ranks: ReadonlyArray<RankState>): Failed => {
  const causes = causesOf(failed.error, ranks)
  const [first] = causes
  const own = first?.evidence.error
  if (first === undefined || own?._tag !== "UserExceptionWithTraceback") {
    const blamed = ranks[failed.error.ranks[0] ?? -1]
    return { ...failed, notes: [...failed.notes, ...(blamed ? mentions(failed.error, blamed) : [])] }
  }
  if ("summary" in failed.error && failed.error.summary === own.summary) return failed
  const blamed = causes.map(({ evidence }) => evidence.rank)
  const fallen = new Set([...failed.casualties, ...failed.error.ranks])
  return {
    ...failed,
    error: new UserExceptionWithTraceback({ ...own, ranks: blamed }),
    casualties: ranks.flatMap(({ rank }) => (fallen.has(rank) && !blamed.includes(rank) ? [rank] : [])),
    notes: [sentence(`${formatRanks(blamed.slice(0, 1))} ${first.how}; then ${failed.error.message}`), ...failed.notes]
  }
}

/**
 * A hang, a mismatch or an exit may be only the symptom of an exception: one that a rank was handling, or that killed
 * one of its threads. This names that exception instead. It never ends an attempt.
 */
export const underlying = perAttempt((watch) => ({
  conclude: (outcome) => Effect.sync(() => (outcome._tag === "Failed" ? reconsider(outcome, watch.ranks) : outcome))
}))
