import { resolve } from "node:path"
import * as Args from "@effect/cli/Args"
import * as Command from "@effect/cli/Command"
import * as Options from "@effect/cli/Options"
import * as Console from "effect/Console"
import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import * as Schema from "effect/Schema"
import { type Place, readCatalog, rebuildIndex, verify } from "../../../layers/checkpoint-store/catalog.js"
import { diskStorage as storage } from "../../../layers/checkpoint-store/diskStorage.js"
import { asideFolder, indexFile, isName, stepOf } from "../../../layers/checkpoint-store/format.js"
import { Metrics } from "../../../services/protocol/lifecycle.js"
import { safeLine } from "../../views/terminal.js"
import { UsageError } from "../exit.js"
import { subcommand } from "../subcommand.js"

const Row = Schema.Struct({
  name: Schema.String,
  path: Schema.String,
  step: Schema.Number,
  status: Schema.Literal("intact", "damaged", "set-aside"),
  damage: Schema.optional(Schema.String),
  bytes: Schema.optional(Schema.Number),
  metrics: Metrics
})
type Row = typeof Row.Type

const Listing = Schema.parseJson(Schema.Struct({ version: Schema.Literal(1), checkpoints: Schema.Array(Row) }), {
  space: 2
})

const locate = Effect.fnUntraced(function* (folder: string) {
  for (const directory of [resolve(folder), resolve(folder, "checkpoints")]) {
    const names = yield* Effect.orElseSucceed(storage.list(directory), () => [])
    if (names.some((name) => name === indexFile || isName(name))) return { storage, directory }
  }
  return yield* new UsageError({ message: `there are no checkpoints in ${folder}, or in a folder "checkpoints" there` })
})

const survey = Effect.fnUntraced(function* (place: Place, depth: "sizes" | "hashes") {
  const { entries, setAside } = yield* readCatalog(place)
  const rowOf = (within: Place, name: string, metrics: Metrics) =>
    Effect.map(verify(within, name, depth), (checked): Row => {
      const where = { name, path: `${within.directory}/${name}`, step: stepOf(name) }
      if (Either.isLeft(checked)) return { ...where, status: "damaged", damage: checked.left.message, metrics }
      const bytes = checked.right.files.reduce((sum, { size }) => sum + size, 0)
      return { ...where, status: within === place ? "intact" : "set-aside", bytes, metrics: checked.right.metrics }
    })
  const aside = { storage, directory: `${place.directory}/${asideFolder}` }
  return yield* Effect.all([
    ...setAside.map((name) => rowOf(aside, name, {})),
    ...entries.map(({ metrics, name }) => rowOf(place, name, metrics))
  ])
})

const render = (rows: ReadonlyArray<Row>): string => {
  const latest = rows.findLast(({ status }) => status === "intact")
  const width = rows.reduce((widest, { name }) => Math.max(widest, name.length), 0)
  const lines = rows.map((row) => {
    const metrics = Object.entries(row.metrics).map(([name, value]) => `${name}=${Number(value.toPrecision(6))}`)
    const status = row === latest ? "latest" : row.status
    return `${row.name.padEnd(width)}  ${status.padEnd(9)}  ${safeLine(row.damage ?? metrics.join(" "))}`.trimEnd()
  })
  return lines.join("\n") || "no checkpoint has been committed"
}

const command = Command.make(
  "checkpoints",
  {
    folder: Args.text({ name: "DIR" }).pipe(Args.withDescription("A run folder, or a checkpoint folder")),
    rebuild: Options.boolean("rebuild").pipe(Options.withDescription("First make a new index from the folders")),
    hashes: Options.boolean("hashes").pipe(Options.withDescription("Check stored hashes too, which reads every file")),
    json: Options.boolean("json").pipe(Options.withDescription("Print JSON"))
  },
  ({ folder, hashes, json, rebuild }) =>
    Effect.gen(function* () {
      const place = yield* locate(folder)
      if (rebuild) {
        yield* rebuildIndex(place)
        yield* Console.error(`regroup: rebuilt ${safeLine(place.directory)}/${indexFile}`)
      }
      const checkpoints = yield* survey(place, hashes ? "hashes" : "sizes")
      yield* Console.log(json ? Schema.encodeSync(Listing)({ version: 1, checkpoints }) : render(checkpoints))
    }).pipe(Effect.catchTag("CheckpointManagerInitializationError", ({ message }) => new UsageError({ message })))
).pipe(Command.withDescription("List and check the stored checkpoints, or rebuild their index"))

export const main = subcommand(command)
