import * as Schema from "effect/Schema"
import { ChargedFailure, Verdict } from "../../../services/Attempt.js"

/*
 * What a job keeps in the store. Every node watches `job/`, which changes twice an attempt. Only the coordinator and
 * the attempt's leader watch `nodes/`, so the messages grow with the number of nodes, not with its square. Nodes of
 * other releases read these keys and fields, so their stored names are fixed.
 */

export const keysOf = (prefix: string, jobId: string) => {
  const root = `${prefix.replace(/\/+$/, "")}/${encodeURIComponent(jobId)}`
  return {
    watched: `${root}/job/`,
    job: `${root}/job/record`,
    /** Holds the coordinator's id, under its lease. */
    coordinator: (instance: string) => `${root}/job/steward/${instance}`,
    nodes: (instance: string) => `${root}/nodes/${instance}/`,
    /** One key for each failure that spent a restart, except the latest, which is in the job's record. */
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

/** An offer's serial number on its node. Each offer is good for one attempt. The store's format calls it `ticket`. */
const serial = Schema.Int.pipe(Schema.propertySignature, Schema.fromKey("ticket"))

/** A node's statement that its previous workers are gone and that it can start `size` new ones. */
export const Offer = Schema.Struct({
  serial,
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

/**
 * Where a node listens for links from other agents. `key` is part of their secret, so only this very node can answer.
 * The store's format calls it `door`.
 */
const listener = Schema.Struct({ port: Schema.Int, key: Schema.String }).pipe(
  Schema.propertySignature,
  Schema.fromKey("door")
)

/** What a node keeps under its lease. */
export const Registration = Schema.Struct({
  ...identity,
  listener,
  nodeRank: Schema.optional(Schema.NonNegativeInt),
  /** The address at which this node reached the store. */
  storeAddress: Schema.String,
  /** `withdrawn` means that the node will run no more workers, and stays only to host the store. */
  offer: Schema.Union(Offer, Schema.Literal("none", "withdrawn"))
})
export type Registration = typeof Registration.Type

/** A registration, and its place in the order of arrival. */
export type Node = Registration & { readonly arrived: number }

const UsedOffer = Schema.Struct({ id: Schema.String, serial })

/** A node in a round, with the serial number and the size of the offer that the round used. */
export const Member = Schema.Struct({ ...identity, serial, size: Schema.NonNegativeInt })
export type Member = typeof Member.Type

/** The member that the latest failures were blamed on, and how many in a row. */
const Suspect = Schema.Struct({ id: Schema.String, failures: Schema.Int })

/** How a round ended, and which of its members the next one need not wait for. */
export const Decision = Schema.Struct({
  round: Schema.Int,
  verdict: Verdict,
  /** Set if the verdict spent a restart. */
  chargedAt: Schema.optional(Schema.Number),
  /** Members whose links were closed, so their workers are gone. */
  dead: Schema.Array(Schema.String),
  /** Members whose workers are gone once their leases have ended. */
  leaving: Schema.Array(Schema.String),
  /** The one of those that must leave because it is at fault. */
  evicted: Schema.optional(Schema.String),
  suspect: Schema.optional(Suspect),
  /** The ranks whose failures last cost a node its place. If they fail on, it was not the node. */
  moved: Schema.optional(Schema.String)
})
export type Decision = typeof Decision.Type

/** What a node that may not join leaves among the registrations for a moment, so that the job can say so. */
const Refusal = Schema.Struct({ refused: Schema.String, reason: Schema.String })

/** These fields must keep their shape in every version, so that versions can be told apart. */
const Envelope = Schema.Struct({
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
  /** How many rounds this instance has had. A round is an attempt, counted from 1 whatever the run folder holds. */
  round: Schema.Int,
  /** The latest round's attempt number, and its members in rank order. */
  attempt: Schema.Int,
  members: Schema.Array(Member),
  /** Offers that earlier rounds used and that are still in the store. They must not be used again. */
  spent: Schema.Array(UsedOffer),
  restarts: Schema.Int,
  last: Schema.optional(Decision),
  phase: Schema.Union(
    Schema.TaggedStruct("Gathering", {}),
    /** The listener and the ports are those of the first member, which leads the attempt. */
    Schema.TaggedStruct("Running", {
      listener,
      masterPort: Schema.Int,
      torchStorePort: Offer.fields.torchStorePort
    }),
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
  refusal: json(Refusal),
  failure: json(ChargedFailure),
  verdict: json(Verdict)
}
