import { statSync } from "node:fs"
import * as Args from "@effect/cli/Args"
import * as Command from "@effect/cli/Command"
import * as Options from "@effect/cli/Options"
import * as Console from "effect/Console"
import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import * as Option from "effect/Option"
import * as Schema from "effect/Schema"
import { ranksThat } from "../../../errors/format.js"
import { formatJson } from "../../../layers/devices/json.js"
import { survey } from "../../../layers/devices/survey.js"
import { fit } from "../../../layers/devices/table/fit.js"
import { describeCause, replaceFile } from "../../../layers/platform/files.js"
import { paintFor, safeLine } from "../../views/terminal.js"
import { CommandFailed, UsageError } from "../exit.js"
import { warning } from "../run/console.js"
import * as Values from "../run/values.js"
import { subcommand } from "../subcommand.js"

const file = Args.text({ name: "FILE" }).pipe(Args.withDescription("An Ascend HCCL rank table"))

const text = (name: string, help: string) =>
  Options.text(name).pipe(Options.withDescription(help), Options.optional, Options.map(Option.getOrUndefined))

const read = <A>(flag: string, value: Values.Value<A>, given: string | undefined) =>
  given === undefined
    ? Either.right(undefined)
    : Either.map(
        Values.decodeAll(Schema.Struct({ value }), new Map([["value", given]]), () => flag),
        ({ value }) => value
      )

const warn = (warnings: ReadonlyArray<string>) =>
  Effect.forEach(warnings, (message) => Console.error(warning(message, paintFor(process.stderr))), { discard: true })

const counted = (count: number, noun: string) => `${count} ${noun}${count === 1 ? "" : "s"}`

const check = Command.make(
  "check",
  { file, json: Options.boolean("json").pipe(Options.withDescription("Print the result as JSON")) },
  Effect.fnUntraced(function* ({ file, json }) {
    const found = survey({ rankTable: file })
    if (Either.isLeft(found)) {
      const { _tag, message, path, reason } = found.left.error
      if (json) yield* Console.log(JSON.stringify({ valid: false, error: { _tag, path, reason, message } }, null, 2))
      return yield* new UsageError({ message })
    }
    const { size: devices, table, warnings } = found.right
    const [format, servers] = [table.format, table.servers.length]
    if (json) return yield* Console.log(JSON.stringify({ valid: true, format, servers, devices, warnings }, null, 2))
    yield* warn(warnings)
    yield* Console.log(
      `${safeLine(file)} is valid: format ${format}, ${counted(servers, "server")}, ${counted(devices, "device")}`
    )
  })
).pipe(Command.withDescription("Say whether a rank table is valid, and if not, where and why"))

const identity = (path: string) =>
  Either.getOrUndefined(
    Either.map(
      Either.try(() => statSync(path, { bigint: true })),
      ({ dev, ino }) => `${dev}:${ino}`
    )
  )

const fitTable = Command.make(
  "fit",
  {
    file,
    replicaSize: text("replica-size", "The devices that one model replica needs"),
    restoreRanks: text("restore-ranks", "The ranks that make up one replica, in place of its size"),
    shardGroups: text("shard-groups", "A JSON file of the groups of ranks that hold the same shard"),
    excludeRanks: text("exclude-ranks", "The faulty ranks, as in 2,5"),
    faultFile: text("fault-file", "A fault-npus or reset.json that names faulty ranks"),
    output: Options.text("output").pipe(
      Options.withAlias("o"),
      Options.withDescription("Where the fitted table goes, in place of standard output"),
      Options.optional,
      Options.map(Option.getOrUndefined)
    )
  },
  Effect.fnUntraced(function* ({ faultFile, file, output, shardGroups, ...given }) {
    const replicaSize = yield* read("--replica-size", Values.integer(1), given.replicaSize)
    const restoreRanks = yield* read("--restore-ranks", Values.RestoreRanks, given.restoreRanks)
    const excludeRanks = yield* read("--exclude-ranks", Values.Ranks, given.excludeRanks)
    if (replicaSize === undefined && restoreRanks === undefined && shardGroups === undefined) {
      return yield* new UsageError({ message: "fit needs --replica-size, --restore-ranks or --shard-groups." })
    }
    const sources = { rankTable: file, excludeRanks, faultFile, replicaSize, restoreRanks, shardGroups }
    const { faulty, need, size, table, variables, warnings } = yield* Either.mapLeft(
      survey(sources),
      ({ error }) => new UsageError({ message: error.message })
    )
    const strangers = excludeRanks?.filter((rank) => rank >= size) ?? []
    if (strangers.length > 0) {
      return yield* new UsageError({
        message: `--exclude-ranks: ${ranksThat(strangers, "is", "are")} not among the table's ${size} ranks.`
      })
    }
    const overwritten = [file, faultFile, shardGroups].find(
      (input) => input && output && identity(input) && identity(input) === identity(output)
    )
    if (overwritten)
      return yield* new UsageError({
        message: `the output would overwrite the input ${overwritten}: name another file.`
      })

    const absent = faultFile !== undefined && identity(faultFile) === undefined
    yield* warn(absent ? [...warnings, `${faultFile} does not exist, so it names no faulty rank`] : warnings)
    const renumbered = yield* Either.mapLeft(fit(table, need, faulty), ({ _tag, message }) => {
      const stale =
        output !== undefined && identity(output) ? `\n${output} is from an earlier fit, and was left as it was.` : ""
      return new CommandFailed({ status: 1, message: `${message} (${_tag})${stale}` })
    })
    const fitted = formatJson(table.rewrite(renumbered))
    if (output === undefined) yield* Console.log(fitted.trimEnd())
    else {
      yield* Effect.try({
        try: () => replaceFile(output, fitted, true),
        catch: (cause) => new UsageError({ message: `${output} cannot be written: ${describeCause(cause)}` })
      })
    }
    yield* Console.error(`regroup: kept ${renumbered.size} of ${counted(size, "device")}; a replica needs ${need}`)
    for (const [name, value] of Object.entries(variables)) yield* Console.error(`regroup: ${name}=${value}`)
  })
).pipe(Command.withDescription("Drop the faulty devices, and keep as many whole replicas as the rest allow"))

export const main = subcommand(
  Command.make(
    "rank-table",
    {},
    () => new UsageError({ message: "rank-table needs check or fit. See regroup rank-table --help." })
  ).pipe(Command.withDescription("Check or fit an Ascend HCCL rank table"), Command.withSubcommands([check, fitTable]))
)
