import { randomInt } from "node:crypto"
import { mkdirSync, mkdtempSync } from "node:fs"
import { join, resolve } from "node:path"
import * as Command from "@effect/cli/Command"
import * as Options from "@effect/cli/Options"
import * as Clock from "effect/Clock"
import * as Console from "effect/Console"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Option from "effect/Option"
import * as Schema from "effect/Schema"
import { flagName } from "../../../errors/settings.js"
import { defaultRunsFolder } from "../../../layers/journal/runs.js"
import { paintFor, safeLine } from "../../views/terminal.js"
import { displayPath } from "../../views/verdict.js"
import { runCampaign } from "../chaos/campaign.js"
import { placeholder, readCommand } from "../chaos/command.js"
import { defaultKinds, drawFaults, faultKinds } from "../chaos/faults.js"
import { heading, jobLines, summarize, summaryLines, trialLines } from "../chaos/report.js"
import { CommandFailed, UsageError } from "../exit.js"
import * as Values from "../run/values.js"
import { subcommand, TrailingArguments } from "../subcommand.js"

const seeds = 2 ** 31

const Settings = Schema.Struct({
  faults: Schema.optional(Values.integer(1, 100_000)),
  kinds: Schema.optional(Values.choices(...faultKinds)),
  seed: Schema.optionalWith(Values.integer(0, seeds - 1), { default: () => randomInt(seeds) }),
  maxDelay: Schema.optionalWith(Values.Interval, { default: () => Duration.seconds(2) }),
  timeout: Schema.optionalWith(Values.Timeout, { default: () => Duration.minutes(5) }),
  readyAfter: Schema.optionalWith(Values.Timeout, { default: () => Duration.infinity }),
  stall: Schema.optionalWith(Values.Interval, { default: () => Duration.seconds(12) }),
  compare: Schema.optional(Values.Name),
  dir: Schema.optionalWith(Values.Name, { default: () => defaultRunsFolder })
})

const option = (name: string, takes: string, help: string) =>
  Options.text(name).pipe(Options.withPseudoName(takes), Options.withDescription(help), Options.optional)

const options = {
  faults: option("faults", "N", "How many faults to inject (4, or 5 on several nodes)."),
  kinds: option("kinds", "KIND,...", `Any of ${faultKinds.join(", ")} (all but disk).`),
  seed: option("seed", "N", "Fixes the faults' order, ranks and delays (random, and printed)."),
  maxDelay: option("max-delay", "TIME", "The longest that the ranks run before a fault (2s)."),
  timeout: option("timeout", "TIME", "A start, verdict or recovery that takes longer is a stall (5m)."),
  readyAfter: option("ready-after", "TIME", "For ranks that use no collective: when they count as running."),
  stall: option("stall", "TIME", "How long a disk fault stalls the run folder (12s)."),
  compare: option("compare", "FILE", `A file that must equal an undisturbed job's, such as ${placeholder}/model.pt.`),
  dir: option("dir", "DIR", `Where a new folder for the jobs is made (${defaultRunsFolder}).`)
}

const sharedState = `the command has no ${placeholder}, so a script that resumes from files of its own will find the last job's, and the comparison will prove nothing`

const newFolder = (parent: string) =>
  Effect.try({
    try: () => {
      mkdirSync(parent, { recursive: true })
      return mkdtempSync(join(resolve(parent), "chaos-"))
    },
    catch: (error) => new UsageError({ message: `chaos cannot make a folder in ${parent} (see --dir): ${error}` })
  })

const chaos = Command.make(
  "chaos",
  { given: options, json: Options.boolean("json").pipe(Options.withDescription("Print the findings as JSON.")) },
  Effect.fnUntraced(function* ({ given, json }) {
    const texts = Object.entries(given).flatMap(([key, text]) => Option.toArray(text).map((one) => [key, one] as const))
    const settings = yield* Values.decodeAll(Settings, new Map(texts), flagName)
    const { compare, seed } = settings
    const command = yield* readCommand(yield* TrailingArguments, new Date(yield* Clock.currentTimeMillis))
    const usual = defaultKinds(command.nodes)
    const { faults: count = usual.length, kinds = usual } = settings
    if (kinds.includes("node") && command.nodes === 1) {
      return yield* new UsageError({ message: "the fault node needs a job of several nodes: give it --nnodes." })
    }
    const folder = yield* newFolder(settings.dir)

    // With --json the table still shows how a long campaign is going, on standard error.
    const paint = paintFor(json ? process.stderr : process.stdout)
    const print = (lines: ReadonlyArray<string>) => (json ? Console.error : Console.log)(lines.join("\n"))
    yield* Console.error(`regroup: chaos with --seed ${seed}, in ${safeLine(displayPath(folder))}`)
    if (compare !== undefined) {
      if (!command.usesPlaceholder) yield* Console.error(`regroup: ${sharedState}`)
      yield* Console.error("regroup: running the job undisturbed first")
    }

    const findings = yield* runCampaign({
      ...settings,
      compare,
      command,
      folder,
      faults: yield* drawFaults({ ...settings, kinds, faults: count }),
      onTrial: (trial, index) => print([...(index === 0 ? [heading] : []), ...trialLines(trial, index, paint)]),
      onJob: (job) => print(jobLines(job))
    })
    const summary = summarize(findings)
    yield* print(summaryLines(summary, paint))
    const { jobs, trials: faults } = findings
    if (json) yield* Console.log(JSON.stringify({ version: 1, seed, folder, summary, faults, jobs }, undefined, 2))
    if (!summary.ok) return yield* new CommandFailed({ status: 1 })
  })
).pipe(
  Command.withDescription(
    `Run a job with seeded faults, and check each verdict and recovery. The job's command line follows --, as for regroup run; ${placeholder} in it stands for a new folder for each job.`
  )
)

export const main = subcommand(chaos, { trailing: true })
