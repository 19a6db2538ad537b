/* Which of a rank's dead threads and children lies behind its failure. Many die harmlessly, so one is blamed only on evidence. */

import { type Innermost, innermost, isAboutChild } from "../../../../errors/innermost.js"
import { type Exception, finalWords, isCasualtyText } from "../../../../errors/signatures.js"
import type { Death, RankState } from "../../engine/ranks.js"

/** A launcher may give its other children half a minute to stop, before it fails itself. */
const childMillis = 60_000
const threadMillis = 10_000

export const originOf = ({ innerRank, kind, name }: Death): string => {
  if (kind === "thread") return `in thread ${name.slice(0, 100)}`
  return innerRank === undefined ? "in a child process" : `in the inner launcher's rank ${innerRank.slice(0, 10)}`
}

export const errorOf = (death: Death, rank: number): Innermost => innermost(death.exception, rank, originOf(death))

/** The first death that is no casualty, of those just before the rank was last heard of. */
export const recentDeath = ({ deaths, heardAt }: RankState, kind: Death["kind"]): Death | undefined => {
  const since = heardAt - (kind === "thread" ? threadMillis : childMillis)
  const recent = deaths.filter((death) => death.kind === kind && death.at >= since)
  return recent.find(({ exception }) => !isCasualtyText(finalWords(exception))) ?? recent[0]
}

/** The dead thread on whose queue, event or future the rank waits. */
export const awaitedDeath = ({ deaths, hold }: RankState): Death | undefined =>
  hold?._tag === "DeadThread" ? deaths.findLast(({ kind, name }) => kind === "thread" && name === hold.name) : undefined

const missesThread =
  /^[\w.]*\b(Empty|Full|TimeoutError|BrokenBarrierError)(:?$|: .*thread)|thread.* (exited|died|dead)/i

/** The death that caused the rank's own exception, where that only says that a thread or child is gone. */
export const deathBehind = (exception: Exception, rank: RankState): Death | undefined => {
  if (missesThread.test(exception.summary)) return rank.deaths.findLast(({ kind }) => kind === "thread")
  if (!isAboutChild(exception)) return undefined
  // A launcher's children fail together. Of commands that ran one after another, it is the last that was checked.
  if (exception.summary.includes("ChildFailedError")) return recentDeath(rank, "process")
  const signalled = !exception.summary.includes("exit status")
  return rank.deaths.findLast(
    ({ at, kind, name }) =>
      kind === "process" &&
      at >= rank.heardAt - threadMillis &&
      (name === "" ? signalled : exception.summary.includes(name))
  )
}
