/** Effect 4's procedures as the core's requests. */

import type * as Effect3 from "effect/Effect"
import * as Predicate3 from "effect/Predicate"
import * as Schema3 from "effect/Schema"
import * as Effect from "effect4/Effect"
import * as Schema from "effect4/Schema"
import { RequestError } from "../errors.js"
import type { Procedure } from "../Inbox.js"
import { schemaToCore } from "./codecs.js"
import { fromCore } from "./fromCore.js"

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

export const callFromCore = (
  call: (request: Request) => Effect3.Effect<unknown, unknown, unknown>
): ((procedure: Procedure, payload: unknown) => Effect.Effect<unknown, unknown, unknown>) =>
  Effect.fnUntraced(function* (procedure: Procedure, given: unknown) {
    const Request = requestClassOf(procedure)
    const payload = yield* Effect.mapError(procedure.payloadSchema.makeEffect(given), (issue) => {
      return new RequestError({
        request: procedure._tag,
        reason: "Encoding",
        detail: new Schema.SchemaError(issue).message
      })
    })
    return yield* fromCore(call(new Request({ payload }, { disableValidation: true })), { hurry: true })
  })
