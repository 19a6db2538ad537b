import { innermost } from "../../../../errors/innermost.js"
import type { JobError } from "../../../../errors/job.js"
import { exceptionIn } from "../../../../errors/printed.js"
import {
  type Exception,
  earlierWords,
  finalWords,
  hints,
  isCasualtyText,
  lastWords,
  signatureIn,
  timeoutIn
} from "../../../../errors/signatures.js"
import { UserExceptionWithTraceback, WorkerExitedError } from "../../../../errors/worker.js"
import type { Exited } from "../../../../services/WorkerGroup.js"
import type { RankState } from "../../engine/ranks.js"
import type { Casualties } from "../../engine/rule.js"
import { deathBehind, originOf } from "./deaths.js"

/** One rank's failure, before it is known whether it is the cause. */
export interface Evidence {
  readonly rank: number
  readonly error: JobError
  /** The rank seems to have failed only because of a peer. */
  readonly casualty: boolean
  /** It gave up waiting for that peer. */
  readonly timeout?: Casualties["timeout"]
  /** The error is that peer's, word for word. */
  readonly relayed?: boolean
  /** For the reader of the verdict, if this is the cause. */
  readonly note?: string
}

interface Place {
  readonly rank: number
  readonly host: string
}

/** `origin` is as for `innermost`. */
export const ofException = ({ host, rank }: Place, raised: Exception, exitCode: number, origin?: string): Evidence => {
  const exception = innermost(raised, rank, origin)
  const { place, relayed, summary } = exception
  const words = finalWords(exception)
  const hint = signatureIn(words)?.text
  // A script may turn the loss of a peer into an exception of its own.
  const lost = [words, ...(hint === undefined ? earlierWords(exception) : [])].find(isCasualtyText)
  const error = new UserExceptionWithTraceback({
    ranks: [rank],
    host,
    summary,
    traceback: raised.traceback,
    exitCode,
    hint,
    place
  })
  return { rank, error, casualty: relayed || lost !== undefined, relayed, timeout: timeoutIn(lost ?? words) }
}

/** An uncaught exception, or the one that killed a thread or a child, where this one only says so. */
export const ofUncaught = (rank: RankState, raised: Exception, exitCode: number): Evidence => {
  const death = deathBehind(raised, rank)
  if (death === undefined) return ofException(rank, raised, exitCode)
  const evidence = ofException(rank, death.exception, exitCode, originOf(death))
  return { ...evidence, note: `Rank ${rank.rank} then failed with ${raised.summary.replace(/[:.]$/, "")}.` }
}

/** `raised` is what a process behind the rank's wrapper reported, if any did. */
export const ofExit = (place: RankState, exit: Exited, raised: Exception | undefined): Evidence => {
  const { code, lastOutput, signal, stack: lastStack } = exit
  // An uncaught exception ends Python and Node with code 1. After any other, a traceback in the output was handled.
  const exception = exit.recorded ?? raised ?? (code === 1 ? exceptionIn(lastOutput) : undefined)
  if (exception !== undefined && code !== null) return ofUncaught(place, exception, code)
  const words = lastWords(exit)
  const hint = (exit.outOfMemory ? hints.killedForMemory : signatureIn(words))?.text
  const error = new WorkerExitedError({
    ranks: [place.rank],
    host: place.host,
    code,
    signal,
    lastOutput,
    lastStack,
    hint
  })
  const casualty = hint === undefined && isCasualtyText(words)
  return { rank: place.rank, error, casualty, timeout: timeoutIn(words) }
}

/** A rank that finished, or left its group, while others still needed it. */
export const leftEarly = (place: Place & { readonly exit: Exited | undefined }, hint?: string): WorkerExitedError =>
  new WorkerExitedError({
    ranks: [place.rank],
    host: place.host,
    code: place.exit?.code ?? null,
    signal: place.exit?.signal ?? null,
    lastOutput: place.exit?.lastOutput ?? "",
    hint
  })

/** The same for a rank whose worker has returned, which counts as code 0 until it has exited. */
export const deserted = (rank: Parameters<typeof leftEarly>[0], hint: string): WorkerExitedError =>
  rank.exit === undefined ? new WorkerExitedError({ ...leftEarly(rank, hint), code: 0 }) : leftEarly(rank, hint)

/** The first cause, blaming also every rank that failed with the very same exception. */
export const mergeAlike = (first: Evidence, all: Iterable<Evidence>): JobError => {
  const { error } = first
  if (error._tag !== "UserExceptionWithTraceback") return error
  const alike = [...all].filter(
    (other) => !other.relayed && other.error._tag === error._tag && other.error.summary === error.summary
  )
  return new UserExceptionWithTraceback({ ...error, ranks: alike.map(({ rank }) => rank).sort((a, b) => a - b) })
}

export const exitCodeOf = (error: JobError): number | undefined => {
  if (error._tag === "WorkerExitedError") return error.code ?? undefined
  return error._tag === "UserExceptionWithTraceback" ? error.exitCode : undefined
}

/** With one-for-one recovery, why a save that was open at the end of an attempt has failed. */
export const groupChanged = "a rank was lost, added or removed meanwhile"

/** Whether a rank that runs on may have failed only because the group changed around it. */
export const followsFromChange = (error: JobError): boolean =>
  error._tag === "CollectiveAbortedError" || (error._tag === "CheckpointWriteError" && error.reason === groupChanged)
