import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import type { WorkerMessage } from "../../../services/Protocol.js"
import type { Inspected } from "../../../services/WorkerGroup.js"
import { processInfo, readKernelFile, startedWith, withDescendants } from "../../platform/procfs.js"
import { signal } from "../../platform/signals.js"
import { readEvidence } from "../diagnostics/evidence.js"
import { requestedStack } from "../diagnostics/faulthandler.js"
import type { Links } from "./control.js"
import type { Rank } from "./rank.js"
import { usageOf } from "./usage.js"

const mainOf = (stack: string) => stack.split(/\n\n(?=Thread )/, 1).join("")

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
const askStacks = Effect.fnUntraced(function* (rank: Rank, links: Links) {
  const asked = links.pids(rank.rank).length
  if (asked === 0) return []
  const answers: Array<{ readonly pid: number | undefined; readonly text: string }> = []
  const answered = yield* Effect.makeLatch()
  const listener = (message: WorkerMessage, pid: number | undefined) => {
    if (message._tag === "Stack" && answers.push({ pid, text: message.text }) === asked) answered.unsafeOpen()
  }
  rank.listeners.add(listener)
  links.send([rank.rank], { _tag: "StackRequest" })
  yield* Effect.raceAll([answered.await, rank.process.exit, Effect.sleep(answerTime)])
  rank.listeners.delete(listener)
  return answers
})

/** The probe has faulthandler answer this signal, SIGRTMAX - 3, which needs no GIL but interrupts system calls. */
const dumpSignal = 61

/** A worker may name any process in its `Hello`, as one in another namespace does. */
const isOwn = (rank: Rank, pid: number) =>
  withDescendants([rank.process.pid]).has(pid) || startedWith(pid, `REGROUP_STACK_FILE=${rank.files.fault}\0`)

const catchesDumpSignal = (pid: number) => {
  const caught = /^SigCgt:\s*([0-9a-f]+)$/m.exec(readKernelFile(`/proc/${pid}/status`) ?? "")?.[1] ?? "0"
  return ((BigInt(`0x${caught}`) >> BigInt(dumpSignal - 1)) & 1n) === 1n
}

/** The stack of a rank that cannot answer, and that is about to be ended anyway. */
const forceStack = Effect.fnUntraced(function* (rank: Rank, pids: ReadonlyArray<number | undefined>, stopped: boolean) {
  const pid = pids.findLast((one) => one !== undefined && isOwn(rank, one) && catchesDumpSignal(one))
  if (pid === undefined) return undefined
  // Once it runs again it may release the other ranks, which are saying where they are just now.
  if (stopped) yield* Effect.sleep(100)
  const before = readEvidence(rank.files.fault).length
  signal(pid, dumpSignal)
  if (stopped) signal(pid, "SIGCONT")
  // Nothing marks the end of a dump but that the file stops growing.
  let dump = ""
  for (let look = 0; look < 25; look++) {
    yield* Effect.sleep(25)
    const text = readEvidence(rank.files.fault).slice(before)
    if (text !== "" && text === dump) break
    dump = text
  }
  return requestedStack(dump)
})

/** The probe's words for a child that it waits for, and in which C code holds the GIL. */
const silentChild = /^Child process (\d+) does not answer\.$/m

const withChildStack = Effect.fnUntraced(function* (rank: Rank, text: string) {
  const [line, pid] = silentChild.exec(text) ?? []
  const stack = line && (yield* forceStack(rank, [Number(pid)], processInfo(Number(pid))?.state === "T"))
  return line && stack ? text.replace(line, () => `${line}\n${mainOf(stack)}`) : text
})

/** Looks at a rank, within two seconds. `threads` is all of its stacks, of which the answer has the one that matters. */
export const inspect = Effect.fnUntraced(function* (rank: Rank, links: Links, last: boolean) {
  const state = stateOf(rank, links)
  const pids = links.pids(rank.rank)
  const answers = state === "stopped" || state === "gone" ? [] : yield* askStacks(rank, links)
  const unheard = pids.filter((pid) => !answers.some((answer) => answer.pid === pid))
  const forced = last && !rank.exited ? yield* forceStack(rank, unheard, state === "stopped") : undefined
  // Behind a wrapper that is itself Python, the newest process is the script.
  const said = pids.toReversed().flatMap((pid) => answers.find((answer) => answer.pid === pid)?.text ?? [])
  const heard = last && forced === undefined && said[0] ? said.with(0, yield* withChildStack(rank, said[0])) : said
  const texts = forced === undefined ? heard : [forced, ...heard]
  const stack = unheard.includes(pids.at(-1)) ? forced : texts[0]
  const inspected: Inspected = {
    _tag: "Inspected",
    rank: rank.rank,
    state,
    usage: usageOf(rank),
    ...(stack && { stack: mainOf(stack) })
  }
  return { inspected, threads: texts.length === 0 ? undefined : texts.join("\n\nIts wrapper:\n") }
})
