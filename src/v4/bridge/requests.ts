/** Effect 4's procedures as the core's requests. */
import * as Predicate3 from "effect/Predicate"
import * as Schema3 from "effect/Schema"
import type { Procedure } from "../Inbox.js"
import { schemaToCore } from "./codecs.js"

type Request = Schema3.TaggedRequest.Any & { readonly payload: unknown }

interface RequestClass extends Schema3.Schema<Request, { readonly _tag: string; readonly payload: unknown }, unknown> {
  new (fields: { readonly payload: unknown }, options: { readonly disableValidation: true }): Request
}

const makeClass = ({ _tag, errorSchema, middlewares, payloadSchema, successSchema }: Procedure): RequestClass => {
  // To skip a middleware might be to skip a check of who is calling.
  if (middlewares.size > 0) throw new TypeError(`an Inbox runs no middleware, and the Rpc ${_tag} has some`)
  if (Predicate3.hasProperty(successSchema, "~effect/rpc/RpcSchema/StreamSchema")) {
    throw new TypeError(`an Inbox gives one answer to a call, and the Rpc ${_tag} is a stream`)
  }
  const parts = {
    payload: { payload: schemaToCore(payloadSchema) },
    success: schemaToCore(successSchema),
    failure: schemaToCore(errorSchema)
  }
  return Schema3.TaggedRequest<Request>()(_tag, parts)
}

const classes = new WeakMap<Procedure, RequestClass>()

/** It throws for a procedure that an `Inbox` cannot honour. */
export const requestClassOf = (procedure: Procedure): RequestClass => {
  const made = classes.get(procedure) ?? makeClass(procedure)
  classes.set(procedure, made)
  return made
}
