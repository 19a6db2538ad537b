import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import type { WorkerMessage } from "../../services/Protocol.js"
import type { Inspected } from "../../services/WorkerGroup.js"
import type { Links } from "./control.js"
import { processInfo } from "./procfs.js"
import type { Rank } from "./rank.js"

const answerTime = Duration.seconds(1)

const states: Readonly<Record<string, Inspected["state"]>> = {
  R: "running",
  D: "uninterruptible",
  T: "stopped",
  t: "stopped"
}

/** Behind a wrapper, the process that matters is the one that is connected. */
const stateOf = (rank: Rank, links: Links): Inspected["state"] => {
  if (rank.exited) return "gone"
  const seen = [rank.process.pid, ...links.pids(rank.rank)].map(
    (pid) => states[(pid === undefined ? undefined : processInfo(pid))?.state ?? ""]
  )
  return (["stopped", "uninterruptible", "running"] as const).find((state) => seen.includes(state)) ?? "sleeping"
}

/** Asks each of the rank's connected processes where it is. */
const askStack = Effect.fnUntraced(function* (rank: Rank, links: Links) {
  const asked = links.pids(rank.rank).length
  if (asked === 0) return undefined
  const answers: Array<{ readonly pid: number | undefined; readonly text: string }> = []
  const answered = yield* Effect.makeLatch()
  const listener = (message: WorkerMessage, pid: number | undefined) => {
    if (message._tag === "Stack" && answers.push({ pid, text: message.text }) === asked) answered.unsafeOpen()
  }
  rank.listeners.add(listener)
  links.send([rank.rank], { _tag: "StackRequest" })
  yield* Effect.raceAll([answered.await, rank.process.exit, Effect.sleep(answerTime)])
  rank.listeners.delete(listener)
  return answers.length > 1 ? answers.map(({ pid, text }) => `Process ${pid}:\n${text}`).join("\n") : answers[0]?.text
})

/** Looks at a rank, within two seconds. */
export const inspect = Effect.fnUntraced(function* (rank: Rank, links: Links, _last: boolean) {
  const state = stateOf(rank, links)
  const stack = state === "stopped" || state === "gone" ? undefined : yield* askStack(rank, links)
  const inspected: Inspected = { _tag: "Inspected", rank: rank.rank, state, ...(stack && { stack }) }
  return inspected
})
