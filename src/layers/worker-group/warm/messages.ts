import * as Schema from "effect/Schema"

/* What the supervisor and a template (python/regroup/_warm) say to each other, as lines of JSON. */

/** The first message. */
export interface Prepare {
  readonly _tag: "Prepare"
  /** How many forks to keep waiting. */
  readonly spares: number
  /** The file to which the ranks append what they import. */
  readonly lessons?: string
  readonly excluded?: ReadonlyArray<string>
  /** The variables whose reading is to be reported. */
  readonly watched?: ReadonlyArray<string>
  /** No rank has run yet, so go by the script's text. */
  readonly guess?: boolean
}

export interface Order {
  readonly env: Readonly<Record<string, string>>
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
  | { readonly _tag: "Fork"; readonly ranks: ReadonlyArray<Order> }

const module = Schema.String

/** A module read one of the watched variables as it was imported. */
const Read = Schema.TaggedStruct("Read", { module, variable: Schema.String })

/** The script set variables before it imported this package, which is left out. `first`: before any other, too. */
const Configured = Schema.TaggedStruct("Configured", {
  module,
  variables: Schema.Array(Schema.String),
  first: Schema.Boolean
})

/** The import of a module did something that forks cannot share. The template ends. */
const Spoiled = Schema.TaggedStruct("Spoiled", { module, reason: Schema.String })
export type Spoiled = typeof Spoiled.Type

const Settled = Schema.TaggedStruct("Settled", {
  /** A file of the template's that is no longer the one on disk. */
  changed: Schema.NullOr(Schema.String),
  /** A module of the template's whose name one of the user's has taken. */
  hidden: Schema.NullOr(Schema.String)
})
export type Settled = typeof Settled.Type

export type Finding = typeof Read.Type | typeof Configured.Type

export const Report = Schema.Union(
  Schema.TaggedStruct("Hello", { pid: Schema.Positive }),
  Read,
  Configured,
  Spoiled,
  Settled,
  Schema.TaggedStruct("Forked", { pids: Schema.Array(Schema.Positive) }),
  /** `status` is the exit code, or a signal's number negated. */
  Schema.TaggedStruct("Exited", { pid: Schema.Positive, status: Schema.Int })
)
export type Report = typeof Report.Type
