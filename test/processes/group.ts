import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import * as Stream from "effect/Stream"
import { WorkerExitedError } from "../../src/errors/worker.js"
import * as NodeWorkerGroup from "../../src/layers/worker-group/NodeWorkerGroup.js"
import type { ProcessOptions } from "../../src/layers/worker-group/spec/options.js"
import type { Attempt, Verdict } from "../../src/services/Attempt.js"
import { type JobEvent, Journal } from "../../src/services/Journal.js"
import { type WorkerEvent, WorkerGroup } from "../../src/services/WorkerGroup.js"
import { python } from "../support/tools.js"

/** The start of a worker that speaks the protocol by hand, with no probe. */
const prelude = `
import json, os, signal, socket, sys, time
RANK, ATTEMPT = int(os.environ["RANK"]), int(os.environ["REGROUP_ATTEMPT"])
def frame(tag, **fields): return json.dumps({"_tag": tag, "attempt": ATTEMPT, **fields}).encode() + b"\\n"
def connect(**fields):
    link = socket.socket(socket.AF_UNIX)
    link.connect(os.environ["REGROUP_SOCKET"])
    link.sendall(frame("Hello", **{"version": 1, "rank": RANK, "pid": os.getpid(), "client": "test", **fields}))
    return link
`

export const rawWorker = (code: string): ProcessOptions => ({
  program: { _tag: "Executable", command: python },
  args: ["-I", "-S", "-u", "-c", prelude + code],
  redirects: 3
})

export const attemptOf = (size: number, number = 0): Attempt => ({
  runId: "test",
  number,
  restarts: number,
  worldSize: size,
  nodes: [{ host: "here", firstRank: 0, size }],
  nodeRank: 0,
  ranks: Array.from({ length: size }, (_, rank) => rank),
  master: { address: "127.0.0.1", port: 1234 }
})

export const blaming = (rank: number, casualties: Array<number>): Verdict => ({
  outcome: {
    _tag: "Failed",
    error: new WorkerExitedError({ ranks: [rank], host: "here", code: 1, signal: null, lastOutput: "" }),
    casualties,
    retry: "policy",
    stacks: [],
    notes: []
  },
  restartAfter: Duration.zero
})

/** The process layer with no watchdog: the test reads the events itself. */
export const startGroup = Effect.fnUntraced(function* (
  options: ProcessOptions,
  attempt: Attempt = attemptOf(1),
  devices: ReadonlyArray<Record<string, string>> = []
) {
  const notices: Array<string> = []
  const record = (event: JobEvent) => Effect.sync(() => void (event._tag === "Notice" && notices.push(event.message)))
  const journal = Layer.succeed(Journal, { runId: "test", firstAttempt: 0, record, events: Stream.empty })
  const context = yield* Layer.build(Layer.provide(NodeWorkerGroup.layer(options), journal))
  const workers = yield* Effect.provide(
    Effect.flatMap(WorkerGroup, (group) => group.start(attempt, { workers: devices })),
    context
  )
  const seen: Array<WorkerEvent> = []
  /** Reads on to the next event with this tag, or that carries a message with it. */
  const next = Effect.fnUntraced(function* (tag: string) {
    for (;;) {
      const event = yield* workers.events.take
      if (event._tag !== "Printed") seen.push(event)
      if (event._tag === tag || (event._tag === "Said" && event.message._tag === tag)) return event
    }
  })
  const tags = () => seen.map((event) => (event._tag === "Said" ? event.message._tag : event._tag))
  return { ...workers, next, notices, seen, tags }
})
