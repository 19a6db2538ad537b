import * as Args from "@effect/cli/Args"
import * as Command from "@effect/cli/Command"
import * as Options from "@effect/cli/Options"
import * as Effect from "effect/Effect"
import * as Option from "effect/Option"
import { formatRanks, ranksThat } from "../../../errors/format.js"
import { listAgents } from "../../../layers/journal/agents.js"
import { reading, refusal } from "../../../layers/journal/runFolder.js"
import { findRun } from "../../../layers/journal/runs.js"
import { describeCause } from "../../../layers/platform/files.js"
import { shareStacks } from "../../../layers/watchdog/engine/ranks.js"
import {
  type Answer,
  type Look,
  readAnswers,
  requestStacks
} from "../../../layers/worker-group/diagnostics/stackRequests.js"
import { paintFor, safeLine, safeText } from "../../views/terminal.js"
import { CommandFailed, UsageError } from "../exit.js"
import { subcommand } from "../subcommand.js"

const pace = { look: 100, askAgain: 3000, giveUp: 10_000 }

/** Ranks that answer one by one do not know how many they are now. Each takes two and a half seconds at most. */
const pooledMillis = 3500

const isPooled = (answers: ReadonlyArray<Answer>) => answers.some(({ alone }) => alone)

const isWhole = (answers: ReadonlyArray<Answer>) =>
  answers.reduce((sum, { looks }) => sum + looks.length, 0) === answers[0]?.worldSize

/** The new answers of the latest attempt, once every rank or every agent of this folder is in them, or time is up. */
const gather = Effect.fnUntraced(function* (runDir: string) {
  const read = reading(runDir, () => readAnswers(runDir))
  const stale = new Set((yield* read).map(({ id }) => id))
  const ask = Effect.try({
    try: () => requestStacks(runDir),
    catch: (cause) => refusal(runDir, `cannot be written, which asking for stacks needs: ${describeCause(cause)}`)
  })
  const agents = (yield* listAgents(runDir)).length
  let answers: ReadonlyArray<Answer> = []
  for (let waited = 0; waited < pace.giveUp; waited += pace.look) {
    // A request made between two attempts reaches neither.
    if (waited % pace.askAgain === 0) yield* ask
    yield* Effect.sleep(pace.look)
    const fresh = (yield* read).filter(({ id }) => !stale.has(id))
    const latest = Math.max(...fresh.map(({ attempt }) => attempt))
    answers = isPooled(fresh) ? fresh : fresh.filter(({ attempt }) => attempt === latest)
    if (isPooled(answers) ? waited + pace.look >= pooledMillis : isWhole(answers) || answers.length >= agents) break
  }
  return answers
})

const withoutStack = {
  stopped: "stopped by a signal",
  uninterruptible: "stuck in the kernel, as on a disk or a driver",
  gone: "no longer running",
  running: "running, but gave no stack: either C code holds the GIL, or there is no probe",
  sleeping: "blocked, but gave no stack: either C code holds the GIL, or there is no probe"
}

const render = (looks: ReadonlyArray<Look>, allThreads: boolean): string => {
  const paint = paintFor(process.stdout)
  const seen = looks.map(({ inspected, threads }) => (allThreads ? { ...inspected, stack: threads } : inspected))
  const silent = Object.entries(withoutStack).flatMap(([state, words]) => {
    const ranks = seen.filter((one) => !one.stack && one.state === state).map(({ rank }) => rank)
    return ranks.length === 0 ? [] : [`${paint("bold", ranksThat(ranks, "is", "are"))} ${words}\n`]
  })
  const shared = shareStacks(seen).map(
    ({ ranks, stack }) => `${paint("bold", `${formatRanks(ranks)}:`)}\n${safeText(stack)}\n`
  )
  return [...silent, ...shared].join("\n")
}

const stacks = Command.make(
  "stacks",
  {
    folder: Args.text({ name: "RUN_DIR" }).pipe(
      Args.withDescription("By default, the newest live run."),
      Args.optional
    ),
    allThreads: Options.boolean("all-threads").pipe(
      Options.withDescription("Show every thread, not only the main one.")
    )
  },
  Effect.fnUntraced(
    function* ({ allThreads, folder }) {
      const answers = yield* Effect.flatMap(findRun(Option.getOrUndefined(folder), { live: true }), gather)
      if (answers[0] === undefined) {
        const message =
          "The job did not answer in 10 s. It is suspended, or has no workers just now: see regroup status."
        return yield* new CommandFailed({ status: 1, message })
      }
      const looks = answers.flatMap((answer) => answer.looks)
      yield* Effect.async<void>(
        (resume) => void process.stdout.write(render(looks, allThreads), () => resume(Effect.void))
      )
      const heard = new Set(looks.map(({ inspected }) => inspected.rank))
      const unheard = Array.from({ length: answers[0].worldSize }, (_, rank) => rank).filter((rank) => !heard.has(rank))
      if (unheard.length > 0 && !isPooled(answers)) {
        const message = `Nothing came from ${formatRanks(unheard)}. On a node with a run folder of its own, run this there.`
        return yield* new CommandFailed({ status: 1, message })
      }
    },
    Effect.catchTag("RunFolderError", ({ message }) => new UsageError({ message: safeLine(message) }))
  )
).pipe(
  Command.withDescription("Show where every rank of a live job is, without disturbing it. Equal stacks are shown once.")
)

export const main = subcommand(stacks)
