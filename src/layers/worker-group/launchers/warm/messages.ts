import * as Schema from "effect/Schema"
import type { Environment } from "../../spec/launcher.js"

/* What the supervisor and a template (python/regroup/_warm) say to each other, as lines of JSON. */

/** The first message. */
export interface Prepare {
  readonly _tag: "Prepare"
  /** The environment of each rank for which a fork is to be kept waiting. */
  readonly ranks: ReadonlyArray<Environment>
  /** The file to which the ranks append what they import. */
  readonly importLog?: string
  /** The variables that are a rank's own, and those that are new in each attempt. */
  readonly own?: ReadonlyArray<string>
  readonly fleeting?: ReadonlyArray<string>
  /** No rank has run yet, so go by the script's text. */
  readonly guess?: boolean
}

interface RankStart {
  readonly env: Environment
  /** The command line of a cold start. */
  readonly command: ReadonlyArray<string>
  readonly args: ReadonlyArray<string>
  readonly cpus: ReadonlyArray<number>
  readonly stdout: string
  readonly stderr: string
}

export type Request =
  | Prepare
  /** Finish importing, at full speed. `Settle` is then answered with `Settled`. */
  | { readonly _tag: "Hurry" | "Settle" }
  | { readonly _tag: "Fork"; readonly ranks: ReadonlyArray<RankStart> }

/** The import of a module did something that forks cannot share. It has been undone, and is left to the ranks. */
const LeftOut = Schema.TaggedStruct("LeftOut", { module: Schema.String, reason: Schema.String })
export type LeftOut = typeof LeftOut.Type

/** The template holds an import that must be done otherwise, and is too old to undo. It ends. */
const Spoiled = Schema.TaggedStruct("Spoiled", { reason: Schema.String })
export type Spoiled = typeof Spoiled.Type

const Settled = Schema.TaggedStruct("Settled", {
  /** A file of the template's that is no longer the one on disk. */
  changed: Schema.NullOr(Schema.String),
  /** A module of the template's whose name one of the user's has taken. */
  hidden: Schema.NullOr(Schema.String)
})
export type Settled = typeof Settled.Type

export const Report = Schema.Union(
  /** It comes again whenever another process takes the template's place. */
  Schema.TaggedStruct("Hello", { pid: Schema.Positive }),
  LeftOut,
  Spoiled,
  Settled,
  Schema.TaggedStruct("Forked", { pids: Schema.Array(Schema.Positive) }),
  /** `status` is the exit code, or a signal's number negated. */
  Schema.TaggedStruct("Exited", { pid: Schema.Positive, status: Schema.Int })
)
export type Report = typeof Report.Type
