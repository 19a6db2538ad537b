import * as Context from "effect/Context"
import * as Data from "effect/Data"
import type * as Effect from "effect/Effect"
import * as Schema from "effect/Schema"
import type { Attempt } from "./Attempt.js"
import { Metrics } from "./protocol/lifecycle.js"
import { Descriptor, Part, ReadablePart, WrittenPart } from "./protocol/snapshot.js"
import { Contact } from "./Rendezvous.js"

// To destructure the namespace would put all of Schema in every bundle.
const [List, Int, Text, Struct] = [Schema.Array, Schema.Int, Schema.String, Schema.Struct]

/** A node could not do what it was asked, or could not be reached. */
export class HolderError extends Data.TaggedError("HolderError")<{ readonly message: string }> {}

export const Header = Struct({ attempt: Int, serial: Int, step: Int, worldSize: Int, metrics: Metrics })
export type Header = typeof Header.Type

export const idOf = ({ attempt, serial }: Pick<Header, "attempt" | "serial">): string => `${attempt}.${serial}`

/** A node's snapshots, each with the parts that it has in full; and the step that it last heard to be on disk. */
const Inventory = Struct({
  snapshots: List(Struct({ header: Header, parts: List(Part) })),
  saved: Schema.NullOr(Int)
})
export type Inventory = typeof Inventory.Type

const nothing = Struct({})
const bytes = Schema.Uint8ArrayFromSelf
const place = { id: Text, name: Text, offset: Int }

/** What a node can be asked, with the request and the answer. Both cross the network as they are. */
export const holderCalls = {
  /**
   * The node takes part in this attempt, as its node number `place`. If the job ends, the first of `heirs` that lives
   * saves the last snapshot, and only an heir is told of `everyone`.
   */
  enter: [
    Struct({ attempt: Int, place: Int, runId: Schema.optional(Text), heirs: List(Contact), everyone: List(Contact) }),
    nothing
  ],
  list: [nothing, Inventory],
  /** How many more bytes the node's memory can take. */
  headroom: [nothing, Struct({ bytes: Schema.Number })],
  /** Adds to a part, which counts only once it is held. */
  append: [Struct({ id: Text, name: Text, bytes }), nothing],
  hold: [Struct({ header: Header, parts: List(WrittenPart) }), nothing],
  /** Gets parts from another node. */
  copy: [Struct({ header: Header, parts: List(Part), from: Contact }), nothing],
  /**
   * Lets go of every other snapshot, unless a later attempt has begun. The free buffers of earlier attempts stay only
   * while the ranks are `recycling`.
   */
  keep: [Struct({ attempt: Int, ids: List(Text), saved: Schema.NullOr(Int), recycling: Schema.Boolean }), nothing],
  /** Gives the paths of up to `count` free buffers of earlier attempts. A first copy into new memory is slow. */
  recycle: [Struct({ count: Int }), Struct({ paths: List(Text) })],
  /** One chunk. */
  read: [Struct(place), Struct({ bytes })],
  /** Makes parts readable as files, for a rank of the node. */
  lend: [Struct({ id: Text, names: List(Text), scratch: Descriptor }), Struct({ parts: List(ReadablePart) })],
  /** Appends some of a part to `file`, and gives the next offset. After the last byte it syncs the file. */
  write: [Struct({ ...place, file: Text }), Struct({ offset: Int })],
  /** Whether the node's part in the job goes on, is `ending`, or is `over`. */
  state: [nothing, Struct({ attempt: Int, phase: Schema.Literal("running", "ending", "over") })]
} as const

export type CallName = keyof typeof holderCalls
export type RequestOf<Name extends CallName> = (typeof holderCalls)[Name][0]["Type"]
export type AnswerOf<Name extends CallName> = (typeof holderCalls)[Name][1]["Type"]

export type HolderCalls = {
  readonly [Name in CallName]: (request: RequestOf<Name>) => Effect.Effect<AnswerOf<Name>, HolderError>
}

/** One node's memory, as the leading node sees it. A node that is alone has no contact. */
export interface Holder extends HolderCalls {
  readonly contact: Contact | undefined
}

/** `runId` is what the job's nodes have in common, if there can be several. */
export type Save = (holders: ReadonlyArray<Holder>, runId: string | undefined) => Effect.Effect<void>

/** Holds the ranks' snapshots, so that they outlive the ranks. The watchdog decides which are taken, kept and saved. */
export class SnapshotStore extends Context.Tag("effect-regroup/SnapshotStore")<
  SnapshotStore,
  {
    /** For the node that leads the attempt: every node's holder, in rank order. */
    readonly holders: (attempt: Attempt) => Effect.Effect<ReadonlyArray<Holder>, HolderError>
    /** Says that this node will start no more attempts, so that the others wait for its `finish`. */
    readonly ending: Effect.Effect<void>
    /**
     * At the end of a job that has a snapshot which is not on disk: one node runs `save` with the holders that it can
     * reach, and the others stay until it has.
     */
    readonly finish: (save: Save) => Effect.Effect<void>
  }
>() {}
