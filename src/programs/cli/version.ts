import { createRequire } from "node:module"
import * as Schema from "effect/Schema"

/** The package's version. It names itself, which works from the source, the library and the bundle alike. */
export const version = (): string =>
  Schema.decodeUnknownSync(Schema.Struct({ version: Schema.String }))(
    createRequire(import.meta.url)("effect-regroup/package.json")
  ).version
