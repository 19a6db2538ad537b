/**
 * What `regroup wrap` adds to its command's environment, and what each job that the command starts takes out again.
 * The `torchrun` beside this file and python/regroup/_wrap read it too.
 */
import { delimiter } from "node:path"
import * as Either from "effect/Either"
import * as Schema from "effect/Schema"
import { pythonBootFolder, torchrunFolder } from "../../../layers/platform/assets.js"
import type { Environment } from "../../job/executables.js"
import { CommandFailed } from "../exit.js"

const Wrap = Schema.parseJson(
  Schema.Struct({
    /** Where `wrap` listens. A job is sent signals there, and answers with its exit status, a line each. */
    socket: Schema.String,
    /** The text of each of `wrap`'s options, by key. */
    options: Schema.Array(Schema.Tuple(Schema.String, Schema.String))
  })
)

/** The folder that goes first in each of these lists. */
const folders = () =>
  Either.mapLeft(
    Either.all({ PATH: torchrunFolder(), PYTHONPATH: pythonBootFolder() }),
    ({ message }) => new CommandFailed({ status: 1, message })
  )

export const wrapEnvironment = (wrap: typeof Wrap.Type, env: Environment): Either.Either<Environment, CommandFailed> =>
  Either.map(folders(), (first) => ({
    ...env,
    ...Object.fromEntries(
      Object.entries(first).map(([name, folder]) => [name, env[name] ? folder + delimiter + env[name] : folder])
    ),
    REGROUP_WRAP: Schema.encodeSync(Wrap)(wrap),
    REGROUP_WRAP_NODE: process.execPath,
    REGROUP_WRAP_SCRIPT: process.argv[1]
  }))

/** Reads what `wrap` has added, and removes it from `env`: a launcher that a rank starts is none of `wrap`'s business. */
export const takeWrap = (env: NodeJS.ProcessEnv) =>
  Either.gen(function* () {
    const wrap = yield* Either.mapLeft(
      Schema.decodeUnknownEither(Wrap)(env.REGROUP_WRAP),
      () => new CommandFailed({ status: 2, message: "REGROUP_WRAP is for regroup wrap to set, and cannot be read." })
    )
    const verdictFile = env.REGROUP_WRAP_VERDICT
    for (const name of Object.keys(env)) if (name.startsWith("REGROUP_WRAP")) delete env[name]
    for (const [name, folder] of Object.entries(yield* folders())) {
      const others = env[name]?.split(delimiter).filter((entry) => entry !== folder) ?? []
      if (others.length === 0) delete env[name]
      else env[name] = others.join(delimiter)
    }
    return { ...wrap, verdictFile }
  })
