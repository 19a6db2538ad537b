import * as Option from "effect/Option"
import * as Schema from "effect/Schema"
import { StoreError } from "./Store.js"

/* The errors of etcd's JSON gateway. etcd gives one gRPC code to many of them, so their words count too. */

export interface EtcdFailure {
  readonly code: number | undefined
  readonly message: string
}

const grpc = { invalid: 3, notFound: 5, forbidden: 7, precondition: 9, dataLoss: 15, unauthenticated: 16 }

const Status = Schema.Struct({ code: Schema.Number, message: Schema.String })

const decode = Schema.decodeUnknownOption(
  Schema.Union(
    // A call's. Up to 3.5 the words are in `error` as well.
    Status,
    // A stream's, from 3.6, and up to 3.5.
    Schema.Struct({ error: Status }),
    Schema.Struct({ error: Schema.Struct({ grpc_code: Schema.optional(Schema.Number), message: Schema.String }) }),
    Schema.Struct({ code: Schema.Number, error: Schema.String })
  )
)

/** The error that a frame reports, if it is one. */
export const failureIn = (frame: unknown): EtcdFailure | undefined => {
  const found = Option.getOrUndefined(decode(frame))
  if (found === undefined || "message" in found) return found
  if ("code" in found) return { code: found.code, message: found.error }
  return "code" in found.error ? found.error : { code: found.error.grpc_code, message: found.error.message }
}

/** The token has expired, or users or roles have changed since it was given. */
export const needsNewToken = ({ code, message }: EtcdFailure): boolean =>
  code === grpc.unauthenticated || /revision (of|in) .*old/.test(message)

/** From 3.6, a path that the gateway does not serve has this code too. */
export const isLeaseGone = ({ code, message }: EtcdFailure): boolean =>
  code === grpc.notFound && message.includes("lease")

export const toStoreError = (failure: EtcdFailure): StoreError => {
  const { code, message } = failure
  const ofCluster = (kind: StoreError["kind"], advice: string) =>
    new StoreError({ kind, reason: `${message}. ${advice}`, ofCluster: true })
  if (message.includes("database space exceeded"))
    return ofCluster("readOnly", "Compact and defragment etcd, and then run: etcdctl alarm disarm")
  if (code === grpc.dataLoss) return ofCluster("readOnly", "See: etcdctl alarm list")
  // Far above its limit, a request is refused by gRPC before etcd sees it.
  if (/request is too large|message larger than max/.test(message))
    return ofCluster("tooLarge", "Raise etcd's --max-request-bytes")
  const aboutUser =
    code === grpc.forbidden || ((code === grpc.invalid || code === grpc.precondition) && /auth|user/.test(message))
  if (aboutUser && !needsNewToken(failure))
    return ofCluster("denied", "Check user in --rdzv-conf, and REGROUP_ETCD_PASSWORD")
  return code === grpc.notFound
    ? new StoreError({ kind: "denied", reason: `it answered ${JSON.stringify(message)}, which is not etcd's v3 JSON` })
    : new StoreError({ kind: "unavailable", reason: message })
}
