import * as CliConfig from "@effect/cli/CliConfig"
import * as Command from "@effect/cli/Command"
import * as CommandDescriptor from "@effect/cli/CommandDescriptor"
import * as HelpDoc from "@effect/cli/HelpDoc"
import type * as Usage from "@effect/cli/Usage"
import * as NodeContext from "@effect/platform-node/NodeContext"
import * as Console from "effect/Console"
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import { identity } from "effect/Function"
import * as HashMap from "effect/HashMap"
import * as Option from "effect/Option"
import { didYouMean } from "../../errors/suggest.js"
import { safeLine } from "../views/terminal.js"
import type { Main } from "./commands.js"
import { type CommandError, UsageError } from "./exit.js"
import { helpText } from "./helpText.js"
import { untilSignalled } from "./signals.js"
import { version } from "./version.js"

/** What followed `--`, untouched, in a command that asks for it. */
export class TrailingArguments extends Context.Reference<TrailingArguments>()("effect-regroup/TrailingArguments", {
  defaultValue: (): ReadonlyArray<string> => []
}) {}

interface Options {
  /** Cuts the arguments at `--` into `TrailingArguments`: @effect/cli would take flags of its own from them. */
  readonly trailing?: boolean
  /** For a command that runs a job, which handles signals itself. Any other is interrupted by them. */
  readonly ownsSignals?: boolean
}

const config = CliConfig.make({ isCaseSensitive: true, showBuiltIns: false, showTypes: false })

/** Each flag in a usage, and whether it takes a value. */
const flagsOf = (usage: Usage.Usage): ReadonlyArray<readonly [string, boolean]> => {
  switch (usage._tag) {
    case "Named":
      return usage.names
        .filter((name) => name.startsWith("-"))
        .map((name) => [name, Option.isSome(usage.acceptedValues)])
    case "Optional":
    case "Repeated":
      return flagsOf(usage.usage)
    case "Alternation":
    case "Concat":
      return [...flagsOf(usage.left), ...flagsOf(usage.right)]
    default:
      return []
  }
}

/** @effect/cli would take a mistyped flag for a positional argument, and its result does not show that it did. */
const checkFlags = (usages: ReadonlyArray<Usage.Usage>, args: ReadonlyArray<string>): Either.Either<void, string> => {
  const flags = new Map([["--help", false], ["-h", false], ["--version", false], ...usages.flatMap(flagsOf)])
  for (let i = 0; i < args.length && args[i] !== "--"; i++) {
    const [flag = "", value] = args[i]?.split("=") ?? []
    if (!/^--?[a-z]/i.test(flag)) continue
    if (!flags.has(flag)) return Either.left(`has no flag ${flag}.${didYouMean(flag, flags.keys())}`)
    if (flags.get(flag) && value === undefined) i++
  }
  return Either.void
}

/**
 * Makes a command's `main`. The handler fails with `UsageError` or `CommandFailed` to set the exit status.
 * `Command.run` is not used, because it prints errors and help in a layout and with colours of its own.
 */
export const subcommand = <Name extends string, A>(
  command: Command.Command<Name, NodeContext.NodeContext, CommandError, A>,
  options: Options = {}
): Main =>
  Effect.fnUntraced(function* (all) {
    const cut = options.trailing && all.includes("--") ? all.indexOf("--") : all.length
    const args = all.slice(0, cut)
    const [name = ""] = Command.getNames(command)
    const child = HashMap.get(Command.getSubcommands(command), args[0] ?? "")
    const usages = [Command.getUsage(command), ...Option.toArray(Option.map(child, CommandDescriptor.getUsage))]
    const hint = options.trailing && cut === all.length ? " The job's command line goes after --." : ""
    const misuse = (cause: string) => new UsageError({ message: `${cause}\nSee regroup ${name} --help.` })

    yield* Either.mapLeft(checkFlags(usages, args), (cause) => new UsageError({ message: `${name} ${cause}${hint}` }))
    const parsed = yield* CommandDescriptor.parse(command.descriptor, [name, ...args], config).pipe(
      Effect.mapError(({ error }) => misuse(safeLine(HelpDoc.toAnsiText(error))))
    )
    if (parsed._tag === "BuiltIn") {
      const { option } = parsed
      const parent = Option.isSome(child) ? `regroup ${name}` : "regroup"
      if (option._tag === "ShowHelp") return yield* Console.log(helpText(parent, option.usage, option.helpDoc))
      if (option._tag === "ShowVersion") return yield* Console.log(version())
      return yield* misuse(`${name} has no flag --completions, --log-level or --wizard.`)
    }
    if (parsed.leftover.length > 0) return yield* misuse(`${name} did not expect "${parsed.leftover[0]}".${hint}`)
    yield* command
      .transform(command.handler(parsed.value), parsed.value)
      .pipe(
        Effect.provideService(TrailingArguments, all.slice(cut + 1)),
        options.ownsSignals ? identity : untilSignalled
      )
  }, Effect.provide(NodeContext.layer))
