import * as Either from "effect/Either"
import { identity } from "effect/Function"
import { packageVersion } from "../../layers/platform/assets.js"

/** The package's version. It throws if the package has lost its package.json. */
export const version = (): string => Either.getOrThrowWith(packageVersion(), identity)
