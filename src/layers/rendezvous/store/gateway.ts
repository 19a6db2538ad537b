import * as Http from "node:http"
import * as Https from "node:https"
import * as Deferred from "effect/Deferred"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import * as Exit from "effect/Exit"
import * as Mailbox from "effect/Mailbox"
import * as Option from "effect/Option"
import * as Redacted from "effect/Redacted"
import * as Schema from "effect/Schema"
import type * as Scope from "effect/Scope"
import { frameParser } from "../../platform/frames.js"
import { routeOf } from "../network/address.js"
import { type Endpoint, formatEndpoint, type Route } from "../network/Network.js"
import { failureIn, isLeaseGone, needsNewToken, toStoreError } from "./etcdFailure.js"
import { StoreError } from "./Store.js"

/* HTTP for etcd's v3 JSON gateway: which member to ask, how long to wait for it, and with what token. */

export interface GatewayOptions {
  readonly endpoints: ReadonlyArray<Endpoint>
  /** The contents of PEM files. Even an empty object turns TLS on. */
  readonly tls?: Pick<Https.AgentOptions, "ca" | "cert" | "key"> | undefined
  readonly credentials?: { readonly user: string; readonly password: Redacted.Redacted } | undefined
}

export interface Gateway {
  /** Asks each member in turn until one answers. `undefined` says that a lease was not found. */
  readonly call: <A, I>(
    path: string,
    body: object,
    reply: Schema.Schema<A, I>
  ) => Effect.Effect<A | undefined, StoreError>
  /**
   * Starts a streaming call, and gives the effect that waits for its next frame. That fails when calls move on to
   * another member, because a member that is cut off would just stay silent. It uses the token of the latest `call`.
   */
  readonly stream: <A, I>(
    path: string,
    body: object,
    frame: Schema.Schema<A, I>
  ) => Effect.Effect<Effect.Effect<A, StoreError>, StoreError, Scope.Scope>
  readonly route: () => Route | undefined
}

/**
 * Bounds, in milliseconds, of the wait for one member. It starts short, for quick failover, and doubles on timeouts.
 */
const waitLimits = { least: 1000, most: 8000 }

const unavailable = (reason: string) => new StoreError({ kind: "unavailable", reason })
const denied = (reason: string) => new StoreError({ kind: "denied", reason })

const fromNode = (error: NodeJS.ErrnoException) => {
  const code = error.code ?? ""
  if (/CERT|SIGNATURE|^ERR_(TLS|SSL)|^EPROTO$/.test(code)) {
    const cause = /^EPROTO$|^ERR_SSL/.test(code)
      ? (/routines:[^:]*:([^:]+)/.exec(error.message)?.[1] ?? code)
      : error.message
    return denied(`TLS failed (${cause}). Check protocol, cacert, cert and key in --rdzv-conf`)
  }
  if (code === "ECONNREFUSED") return unavailable("nothing listens there")
  if (code === "ECONNRESET")
    return unavailable("it closed the connection (if it uses TLS, see protocol=https in --rdzv-conf)")
  return unavailable(error.syscall === "getaddrinfo" ? "its name does not resolve" : error.message || code)
}

const decodeAs = <A, I>(schema: Schema.Schema<A, I>, frame: unknown): Effect.Effect<A, StoreError> => {
  const failure = failureIn(frame)
  if (failure !== undefined) return Effect.fail(toStoreError(failure))
  return Effect.mapError(Schema.decodeUnknown(schema)(frame), () => unavailable("it does not answer as etcd v3 does"))
}

const Token = Schema.Struct({ token: Schema.String })

export const makeGateway = ({
  credentials,
  endpoints,
  tls
}: GatewayOptions): Effect.Effect<Gateway, never, Scope.Scope> =>
  Effect.gen(function* () {
    const agent = yield* Effect.acquireRelease(
      Effect.sync(() => (tls ? new Https.Agent({ ...tls, keepAlive: true }) : new Http.Agent({ keepAlive: true }))),
      (agent) => Effect.sync(() => agent.destroy())
    )
    let member = 0
    let memberAbandoned = yield* Deferred.make<never, StoreError>()
    let wait = waitLimits.least
    let token: string | undefined
    let route: Route | undefined

    const post = Effect.fnUntraced(function* (to: Endpoint, path: string, body: object) {
      const frames = yield* Mailbox.make<unknown, StoreError>()
      const fail = (error: StoreError) => void frames.unsafeDone(Exit.fail(error))
      const onResponse = (response: Http.IncomingMessage) => {
        const parse = frameParser((frame) => void frames.unsafeOffer(frame))
        const seen = routeOf(response.socket)
        let start = ""
        const feed = (chunk: Buffer) => {
          start ||= chunk.toString("utf8", 0, 200).trim()
          if (parse(chunk) === undefined) return
          const reason = `it answered ${response.statusCode} ${JSON.stringify(start)}, which is not etcd's v3 JSON`
          if (response.statusCode === 413) return fail(new StoreError({ kind: "tooLarge", reason, ofCluster: true }))
          fail(response.statusCode === 400 || response.statusCode === 404 ? denied(reason) : unavailable(reason))
        }
        if (response.statusCode === 200) route = seen
        response.on("data", feed).on("error", (error) => fail(fromNode(error)))
        response.on("end", () => {
          feed(Buffer.from("\n"))
          fail(unavailable("it closed the connection"))
        })
      }
      // A member without a leader would otherwise hold a call for seconds, and a watch for ever.
      const headers = { "Grpc-Metadata-hasleader": "true", ...(token !== undefined && { Authorization: token }) }
      const options = { ...to, path: `/v3/${path}`, method: "POST", agent, headers }
      const request = yield* Effect.acquireRelease(
        Effect.sync(() => (tls ? Https : Http).request(options, onResponse).on("error", (e) => fail(fromNode(e)))),
        (request) => Effect.sync(() => request.destroy())
      )
      request.end(JSON.stringify(body))
      return frames
    })

    /** Reads to the end of the answer, which lets its connection be used again. */
    const exchange = (to: Endpoint, path: string, body: object) =>
      post(to, path, body).pipe(
        Effect.flatMap((frames) => Effect.zipLeft(frames.take, Effect.ignore(frames.await))),
        Effect.catchTag("NoSuchElementException", () => unavailable("it closed the connection")),
        Effect.scoped
      )

    const logIn = Effect.fnUntraced(function* (to: Endpoint) {
      if (credentials === undefined || token !== undefined) return
      const body = { name: credentials.user, password: Redacted.value(credentials.password) }
      token = (yield* decodeAs(Token, yield* exchange(to, "auth/authenticate", body))).token
    })

    const ask = Effect.fnUntraced(function* <A, I>(
      to: Endpoint,
      path: string,
      body: object,
      reply: Schema.Schema<A, I>
    ) {
      yield* logIn(to)
      let frame = yield* exchange(to, path, body)
      const stale = failureIn(frame)
      if (stale !== undefined && needsNewToken(stale)) {
        token = undefined
        yield* logIn(to)
        frame = yield* exchange(to, path, body)
      }
      const failure = failureIn(frame)
      return failure !== undefined && isLeaseGone(failure) ? undefined : yield* decodeAs(reply, frame)
    })

    const current = () => Option.fromNullable(endpoints[member % endpoints.length])
    const noEndpoint = () => denied("no endpoint was given: see --rdzv-endpoint")
    const tooSlow = unavailable("it does not answer")

    const call: Gateway["call"] = Effect.fnUntraced(function* (path, body, reply) {
      const errors = new Map<Endpoint, StoreError>()
      for (let left = Math.max(1, endpoints.length); left > 0; left--) {
        const [asked, to] = [member, yield* Effect.mapError(current(), noEndpoint)]
        const limit = Effect.timeoutFail({ duration: wait, onTimeout: () => tooSlow })
        const [took, result] = yield* ask(to, path, body, reply).pipe(limit, Effect.either, Effect.timed)
        if (Either.isRight(result)) {
          wait = Math.min(wait, Math.max(waitLimits.least, 4 * Duration.toMillis(took)))
          return result.right
        }
        if (result.left.ofCluster) return yield* result.left
        errors.set(to, result.left)
        // Calls that failed together move on by one member, not by one each.
        if (asked !== member) continue
        member++
        const watches = memberAbandoned
        memberAbandoned = yield* Deferred.make<never, StoreError>()
        yield* Deferred.fail(watches, result.left)
      }
      const all = [...errors.values()]
      if (all.includes(tooSlow)) wait = Math.min(waitLimits.most, 2 * wait)
      const reasons = [...errors].map(([to, { reason }]) =>
        errors.size > 1 ? `${formatEndpoint(to)}: ${reason}` : reason
      )
      return yield* (all.every(({ kind }) => kind === "denied") ? denied : unavailable)(reasons.join("; "))
    })

    const stream: Gateway["stream"] = Effect.fnUntraced(function* (path, body, frame) {
      const [abandoned, to] = [memberAbandoned, current()]
      const frames = yield* post(yield* Effect.mapError(to, noEndpoint), path, body)
      yield* Effect.forkScoped(Effect.catchAll(abandoned, (error) => frames.fail(error)))
      return frames.take.pipe(
        Effect.catchTag("NoSuchElementException", () => unavailable("it closed the connection")),
        Effect.flatMap((next) => decodeAs(frame, next))
      )
    })

    return { call, stream, route: () => route }
  })
