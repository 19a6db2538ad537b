import * as Schema from "effect/Schema"
import { ChargedFailure, Verdict } from "../../../services/Attempt.js"

/*
 * What a job keeps in the store. Every node watches `job/`, which changes twice an attempt. Only the steward and the
 * attempt's leader watch `nodes/`, so the messages grow with the number of nodes, not with its square.
 */

export const keysOf = (prefix: string, jobId: string) => {
  const root = `${prefix.replace(/\/+$/, "")}/${encodeURIComponent(jobId)}`
  return {
    watched: `${root}/job/`,
    job: `${root}/job/record`,
    /** Held, under its lease, by the node that forms the attempts. */
    steward: (instance: string) => `${root}/job/steward/${instance}`,
    nodes: (instance: string) => `${root}/nodes/${instance}/`,
    /** One key for each charged failure but the latest, which is in the record. */
    failures: `${root}/failures/`
  }
}
export type Keys = ReturnType<typeof keysOf>

/** What all nodes of a job must agree on. Times are in milliseconds. */
export const Terms = Schema.Struct({
  minNodes: Schema.Int,
  maxNodes: Schema.Int,
  restartPolicy: Schema.String,
  nodeTimeout: Schema.Number,
  storeTimeout: Schema.Number
})
export type Terms = typeof Terms.Type

/** A node's word that its last workers are gone and that it can start new ones. */
export const Offer = Schema.Struct({
  /** Counts the node's offers. Each is good for one attempt. */
  ticket: Schema.Int,
  size: Schema.NonNegativeInt,
  firstRank: Schema.optional(Schema.NonNegativeInt),
  worldSize: Schema.optional(Schema.NonNegativeInt),
  firstAttempt: Schema.NonNegativeInt,
  masterPort: Schema.Int,
  /** Where the node would serve PyTorch's store. */
  torchStorePort: Schema.optional(Schema.Int)
})
export type Offer = typeof Offer.Type

const identity = {
  /** New for each agent process. */
  id: Schema.String,
  host: Schema.String,
  pid: Schema.Int,
  address: Schema.String,
  /** `--role`, unless it is the default. */
  role: Schema.optional(Schema.String),
  hostsStore: Schema.optional(Schema.Literal(true))
}

/** Where a node takes links. `key` is part of their secret, so whoever answers is this very node. */
const Door = Schema.Struct({ port: Schema.Int, key: Schema.String })

/** What a node keeps under its lease. */
export const Registration = Schema.Struct({
  ...identity,
  door: Door,
  nodeRank: Schema.optional(Schema.NonNegativeInt),
  /** The address at which this node reached the store. */
  storeAddress: Schema.String,
  /** `withdrawn`: it will run no more workers, and stays only to host the store. */
  offer: Schema.Union(Offer, Schema.Literal("none", "withdrawn"))
})
export type Registration = typeof Registration.Type

/** A registration, and its place in the order of arrival. */
export type Node = Registration & { readonly arrived: number }

const Ticket = Schema.Struct({ id: Schema.String, ticket: Schema.Int })

export const Member = Schema.Struct({ ...identity, ticket: Schema.Int, size: Schema.NonNegativeInt })
export type Member = typeof Member.Type

/** How a round ended, and which of its members the next one need not wait for. */
export const Decision = Schema.Struct({
  round: Schema.Int,
  verdict: Verdict,
  /** Set if the verdict spent a restart. */
  chargedAt: Schema.optional(Schema.Number),
  /** Their links were closed, so their workers are gone. */
  dead: Schema.Array(Schema.String),
  /** Their workers are gone once their leases are. */
  leaving: Schema.Array(Schema.String)
})
export type Decision = typeof Decision.Type

/** These fields must keep their shape in every version, so that versions can be told apart. */
export const Envelope = Schema.Struct({
  version: Schema.Int,
  /** New each time that the job id is used. */
  instance: Schema.String
})

/** The one record of a job. It changes only by compare-and-set. */
export const Job = Schema.Struct({
  ...Envelope.fields,
  /** What the first node called this run. */
  name: Schema.String,
  terms: Terms,
  /** The job's own clock when this was written: the sum of times that nodes measured, each on its own clock. */
  clock: Schema.Number,
  /** How many attempts have been formed. */
  round: Schema.Int,
  /** The latest round's attempt number, and its members in rank order. */
  attempt: Schema.Int,
  members: Schema.Array(Member),
  /** Offers of earlier rounds that are still in the store. */
  spent: Schema.Array(Ticket),
  restarts: Schema.Int,
  last: Schema.optional(Decision),
  phase: Schema.Union(
    Schema.TaggedStruct("Gathering", {}),
    /** The door and the ports are those of the first member, which leads the attempt. */
    Schema.TaggedStruct("Running", { door: Door, masterPort: Schema.Int, torchStorePort: Offer.fields.torchStorePort }),
    Schema.TaggedStruct("Ended", { verdict: Verdict })
  )
})
export type Job = typeof Job.Type

const json = <A, I>(schema: Schema.Schema<A, I>) => ({
  encode: Schema.encodeSync(Schema.parseJson(schema)),
  decode: Schema.decodeUnknownOption(Schema.parseJson(schema))
})

export const stored = {
  envelope: json(Envelope),
  job: json(Job),
  registration: json(Registration),
  failure: json(ChargedFailure),
  verdict: json(Verdict)
}
