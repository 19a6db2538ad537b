import * as Either from "effect/Either"
import { identity } from "effect/Function"
import * as Schema from "effect/Schema"
import { packageJson } from "../../layers/platform/assets.js"
import { readText } from "../../layers/platform/files.js"

/** The package's version. It throws if the package has lost its package.json. */
export const version = (): string =>
  Schema.decodeSync(Schema.parseJson(Schema.Struct({ version: Schema.String })))(
    readText(Either.getOrThrowWith(packageJson(), identity))
  ).version
