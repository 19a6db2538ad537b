import { createHmac, randomBytes, timingSafeEqual } from "node:crypto"
import * as Effect from "effect/Effect"
import * as Schema from "effect/Schema"
import { protocolVersion } from "../../../services/Protocol.js"
import { type Link, LinkError } from "./Network.js"

/*
 * Each side sends a fresh nonce, and then an HMAC of both under the secret, so the secret itself never travels and
 * no proof can be replayed. The caller proves first: a stranger who connects learns nothing to guess against.
 */

/** This frame must keep its shape in every version, so that versions can be told apart. */
const Greeting = Schema.Struct({ regroup: Schema.Int, nonce: Schema.String, auth: Schema.Boolean })
type Greeting = typeof Greeting.Type

/** Null says that the other side's proof was wrong. */
const Proof = Schema.Struct({ proof: Schema.NullOr(Schema.String) })

const foreign = new LinkError({
  kind: "foreign",
  reason: "what listens there does not answer as a Regroup agent (agents of torchrun cannot be mixed in)"
})

const denied = (reason: string) => new LinkError({ kind: "denied", reason })

const receive = <A>(link: Link, schema: Schema.Schema<A>) =>
  link.incoming.take.pipe(
    Effect.flatMap(Schema.decodeUnknown(schema)),
    Effect.mapError(() => foreign)
  )

const greeting = (secret: string): Greeting => ({
  regroup: protocolVersion,
  nonce: randomBytes(24).toString("base64"),
  auth: secret !== ""
})

const proof = (secret: string, role: "caller" | "listener", caller: Greeting, listener: Greeting) =>
  createHmac("sha256", secret)
    .update(JSON.stringify([role, caller.nonce, listener.nonce]))
    .digest("base64")

const matches = (given: string | null, expected: string) => {
  const [a, b] = [Buffer.from(given ?? ""), Buffer.from(expected)]
  return a.length === b.length && timingSafeEqual(a, b)
}

export const wrongSecret = "its secret differs from this node's"

const compare = Effect.fnUntraced(function* (ours: Greeting, theirs: Greeting) {
  if (theirs.regroup !== ours.regroup) {
    const versions = `it speaks protocol version ${theirs.regroup}, and this node ${ours.regroup}`
    return yield* denied(`${versions}. Install the same release of Regroup on every node`)
  }
  if (theirs.auth !== ours.auth) {
    const who = theirs.auth ? "this node has --no-auth, and it has not" : "it has --no-auth, and this node has not"
    return yield* denied(`${who}. Give --no-auth to every node or to none`)
  }
})

export const proveAsCaller = Effect.fnUntraced(function* (link: Link, secret: string) {
  const ours = greeting(secret)
  link.send(ours)
  const theirs = yield* receive(link, Greeting)
  yield* compare(ours, theirs)
  link.send({ proof: proof(secret, "caller", ours, theirs) })
  const answer = yield* receive(link, Proof)
  if (!matches(answer.proof, proof(secret, "listener", ours, theirs))) return yield* denied(wrongSecret)
})

/** `admit` runs before the caller hears that it is in, and so before it sends anything more. */
export const proveAsListener = Effect.fnUntraced(function* (link: Link, secret: string, admit: () => void) {
  const ours = greeting(secret)
  const theirs = yield* receive(link, Greeting)
  link.send(ours)
  yield* compare(ours, theirs)
  const answer = yield* receive(link, Proof)
  if (!matches(answer.proof, proof(secret, "caller", theirs, ours))) {
    link.send({ proof: null })
    return yield* denied(`${wrongSecret}. Set REGROUP_TOKEN to one value on every node`)
  }
  admit()
  link.send({ proof: proof(secret, "listener", theirs, ours) })
})
