import { createServer, type IncomingMessage, type ServerResponse } from "node:http"
import * as Effect from "effect/Effect"
import * as Metric from "effect/Metric"
import type * as Scope from "effect/Scope"
import * as Stream from "effect/Stream"
import { type Feed, follow } from "../../layers/journal/feed.js"
import { listen } from "../../layers/platform/listen.js"
import { Journal, type JournalEntry } from "../../services/Journal.js"
import { renderPrometheus } from "./prometheus.js"

interface Health {
  readonly state: "waiting" | "running" | "stopping" | "ended"
  readonly attempt: number | null
}

const next = (health: Health, entry: JournalEntry): Health => {
  if (entry._tag === "AttemptStarted") return { state: "running", attempt: entry.attempt }
  if (entry._tag === "AttemptDecided") return { ...health, state: "stopping" }
  if (entry._tag === "AttemptEnded") return { ...health, state: "waiting" }
  return entry._tag === "JobEnded" ? { ...health, state: "ended" } : health
}

const limits = { requestTimeout: 10_000, headersTimeout: 10_000 }
const maxConnections = 64

/**
 * Serves `/metrics` and `/health` until the scope closes, and gives the port. Health is 200 whenever the supervisor
 * can answer: a probe that failed during a restart would kill the job that is being saved.
 */
export const serveMetrics = Effect.fnUntraced(function* (address: {
  readonly host: string
  readonly port: number
}): Effect.fn.Return<number, Error, Journal | Feed | Scope.Scope> {
  const { runId } = yield* Journal
  let health: Health = { state: "waiting", attempt: null }
  const note = (entry: JournalEntry) =>
    Effect.sync(() => {
      health = next(health, entry)
    })
  yield* follow(Stream.runForEach(note))

  const answer = ({ method, url = "" }: IncomingMessage, response: ServerResponse) => {
    const send = (status: number, type: string, body: string, headers = {}) =>
      response
        .writeHead(status, {
          "content-type": `${type}; charset=utf-8`,
          "x-content-type-options": "nosniff",
          ...headers
        })
        .end(body)
    const [path] = url.split("?")
    if (method !== "GET" && method !== "HEAD") send(405, "text/plain", "Only GET is served.\n", { allow: "GET, HEAD" })
    else if (path === "/metrics") send(200, "text/plain; version=0.0.4", renderPrometheus(Metric.unsafeSnapshot()))
    else if (path === "/health" || path === "/healthz")
      send(200, "application/json", `${JSON.stringify({ runId, ...health })}\n`)
    else send(404, "text/plain", "Try /metrics or /health.\n")
  }

  const server = Object.assign(createServer(limits, answer), { maxConnections })
  // A scraper that keeps its connection open must not hold up the exit.
  yield* Effect.addFinalizer(() => Effect.sync(() => server.closeAllConnections()))
  return yield* listen(server, { host: address.host, port: address.port })
})
