import { hostname } from "node:os"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as FiberSet from "effect/FiberSet"
import * as Mailbox from "effect/Mailbox"
import { RequestError } from "../../../errors/handle.js"
import type { JobError } from "../../../errors/job.js"
import { withStacks } from "../../../errors/stacks.js"
import { WorkerExitedError } from "../../../errors/worker.js"
import { localShare, type Verdict } from "../../../services/Attempt.js"
import type { SupervisorMessage, WorkerMessage } from "../../../services/Protocol.js"
import type { Reply, Request } from "../../../services/protocol/inbox.js"
import type { LocalWorkers, WorkerCommand, WorkerEvent, WorkerGroup } from "../../../services/WorkerGroup.js"
import { relay, unreadIn } from "./relay.js"

/** A request, from its `call` until its answer. */
interface Call {
  readonly tag: string
  readonly message: Request
  readonly settle: (exit: Exit.Exit<string, JobError | RequestError>) => void
  /** The rank that has it in hand. */
  server?: Server | undefined
  cancelled?: true
  /** Its handler was interrupted, most likely because the rank is failing. */
  interrupted?: Reply
}

/** A rank that has served. */
interface Server {
  readonly send: (message: SupervisorMessage) => void
  readonly tellLoad: (requests: number | null) => void
  readonly calls: Map<number, Call>
  tags: ReadonlySet<string>
  capacity: number
  /** It has been told to drain, or has failed. */
  closed: boolean
  /** How it failed. A rank that fails as it drains is in no verdict. */
  cause?: JobError | undefined
  /** A `Drain` that waits until the queue holds nothing more for the rank. */
  drain?: SupervisorMessage | undefined
}

/** Hands an application's requests to this node's ranks. They do not pass the watchdog, and so never wait for it. */
export interface Dispatcher {
  /** The same group, whose ranks now get requests. */
  readonly serve: (group: WorkerGroup["Type"]) => WorkerGroup["Type"]
  /** Waits for a rank with room, and then for its answer. */
  readonly call: (
    tag: string,
    request: Pick<Request, "payload" | "parent">
  ) => Effect.Effect<string, JobError | RequestError>
  /** Whether any rank is serving. */
  readonly isServed: () => boolean
  /** After `refuse`, waits until a rank is serving, or no call waits for one. */
  readonly attended: Effect.Effect<void>
  /** Refuses new calls. Those that wait are still served. */
  readonly refuse: (why: string) => void
  /** Fails the calls that wait, too. */
  readonly close: (why: string) => void
}

/** How long a request whose handler was interrupted waits to learn of a root cause. */
const causePatience = "1 second"

const failure = ({ tag }: Pick<Call, "tag">, reason: RequestError["reason"], detail: string) =>
  Exit.fail(new RequestError({ request: tag, reason, detail }))

const failCalls = (server: Server, cause: JobError | undefined, by = "") => {
  const calls = [...server.calls.values()]
  server.calls.clear()
  for (const call of calls) {
    call.server = undefined
    call.settle(cause ? Exit.fail(cause) : failure(call, "Interrupted", `it was cut short by ${by}`))
  }
}

export const makeDispatcher = (): Dispatcher => {
  /** The one that has gone longest without a request comes first. */
  const servers = new Set<Server>()
  /** By tag, so that a request that no rank has room for holds up no other kind. */
  const queues = new Map<string, Set<Call>>()
  const known = { tags: new Set<string>(), ranks: new Set<number>(), size: 1 }
  let lastId = 0
  let refusal: string | undefined
  const attended = Effect.unsafeMakeLatch()

  const isServed = () => [...servers].some(({ capacity, closed }) => capacity > 0 && !closed)
  const isAttended = () => queues.size === 0 || isServed()

  const enqueue = (call: Call, first = false) => {
    const queue = queues.get(call.tag) ?? new Set()
    queues.set(call.tag, first ? new Set([call, ...queue]) : queue.add(call))
  }
  const dequeue = (call: Call) => {
    const queue = queues.get(call.tag)
    if (queue?.delete(call) && queue.size === 0) queues.delete(call.tag)
  }

  const leastBusy = (tag: string) => {
    let best: Server | undefined
    for (const server of servers) {
      const { calls, capacity, closed, tags } = server
      if (closed || calls.size >= Math.min(capacity, best?.calls.size ?? capacity) || !tags.has(tag)) continue
      if (calls.size === 0) return server
      best = server
    }
    return best
  }

  /** The oldest request that a rank has room for. */
  const nextMatch = () => {
    let match: readonly [Call, Server] | undefined
    for (const [tag, [call]] of queues) {
      const server = call && call.message.id < (match?.[0].message.id ?? Infinity) ? leastBusy(tag) : undefined
      if (call && server) match = [call, server]
    }
    return match
  }

  const failWaiting = (tags: ReadonlyArray<string>, reason: RequestError["reason"], detail: string) => {
    for (const tag of tags) {
      const calls = queues.get(tag) ?? []
      queues.delete(tag)
      for (const call of calls) call.settle(failure(call, reason, detail))
    }
  }

  const dispatch = () => {
    for (let match = nextMatch(); match !== undefined; match = nextMatch()) {
      const [call, server] = match
      dequeue(call)
      call.server = server
      server.calls.set(call.message.id, call)
      servers.delete(server)
      servers.add(server)
      if (server.calls.size === 1) server.tellLoad(1)
      server.send(call.message)
    }
    if (known.ranks.size >= known.size && queues.size > 0) {
      const unknown = [...queues.keys()].filter((tag) => !known.tags.has(tag))
      failWaiting(unknown, "Unknown", `no rank has a handler for it. They serve ${[...known.tags].join(", ")}`)
    }
    if (refusal === undefined) return
    if (isAttended()) attended.unsafeOpen()
    for (const server of servers) {
      const { capacity, drain, tags } = server
      if (drain === undefined || (capacity > 0 && [...tags].some((tag) => queues.has(tag)))) continue
      Object.assign(server, { closed: true, drain: undefined })
      server.send(drain)
    }
  }

  const settle = (server: Server, { id, outcome, text }: Reply) => {
    const call = server.calls.get(id)
    if (call === undefined) return
    server.calls.delete(id)
    call.server = undefined
    if (server.capacity > 0) server.tellLoad(server.calls.size)
    if (outcome !== "Declined") call.settle(outcome === "Answered" ? Exit.succeed(text) : failure(call, outcome, text))
    else if (!call.cancelled) enqueue(call, true)
  }

  /** The ranks are being stopped, so no answer will come. */
  const lose = (lost: ReadonlyArray<Server>, outcome: Verdict["outcome"] | undefined) => {
    const by = outcome?._tag === "Resized" ? "a resize" : "the end of the job"
    for (const server of lost.filter((server) => servers.delete(server)))
      failCalls(server, outcome?._tag === "Failed" ? withStacks(outcome) : server.cause, by)
  }

  /** Once the job is stopping, no verdict will come. */
  const noteFailure = (server: Server, cause: JobError) => {
    server.closed = true
    server.cause ??= cause
    if (refusal !== undefined) failCalls(server, server.cause)
  }

  const attach = Effect.fnUntraced(function* (workers: LocalWorkers) {
    const events = yield* Mailbox.make<WorkerEvent>()

    const outbox = yield* Mailbox.make<WorkerCommand>()
    const own = new Map<number, Server>()
    const fork = yield* FiberSet.makeRuntime()
    let stopped = false

    const serverOf = (rank: number) => {
      const server: Server = own.get(rank) ?? {
        send: (message) => outbox.unsafeOffer({ _tag: "Send", ranks: [rank], message }),
        tellLoad: (requests) => events.unsafeOffer({ _tag: "Said", rank, message: { _tag: "Load", requests } }),
        ...{ calls: new Map(), tags: new Set(), capacity: 0, closed: false }
      }
      own.set(rank, server)
      return server
    }

    const hearReply = (server: Server, reply: Reply) => {
      const call = server.calls.get(reply.id)
      if (reply.outcome !== "Interrupted" || call === undefined || call.cancelled) return settle(server, reply)
      call.interrupted = reply
      const giveUp = Effect.sync(() => {
        settle(server, reply)
        dispatch()
      })
      fork(Effect.interruptible(Effect.delay(giveUp, causePatience)))
    }

    const hear = (rank: number, message: WorkerMessage) => {
      if (message._tag === "Serving") {
        const server = Object.assign(serverOf(rank), { tags: new Set(message.tags), capacity: message.capacity })
        servers.add(server)
        server.tellLoad(message.capacity > 0 ? server.calls.size : null)
        known.ranks.add(rank)
        for (const tag of message.tags) known.tags.add(tag)
      } else if (message._tag === "Reply") hearReply(serverOf(rank), message)
      else if (message._tag === "Fail") noteFailure(serverOf(rank), message.error)
      else if (message._tag === "Done") {
        // It has replied to all that it read.
        const server = Object.assign(serverOf(rank), { closed: true })
        for (const [id, { interrupted }] of [...server.calls].reverse())
          settle(server, interrupted ?? { _tag: "Reply", id, outcome: "Declined", text: "" })
      } else return
      dispatch()
    }

    const pass = (event: WorkerEvent) => {
      if (event._tag !== "Said" || event.message._tag !== "Reply") events.unsafeOffer(event)
      if (stopped) return
      if (event._tag === "Said") hear(event.rank, event.message)
      else if (event._tag === "Exited" && event.code !== 0) {
        const { code, lastOutput, rank, signal } = event
        noteFailure(
          serverOf(rank),
          new WorkerExitedError({ ranks: [rank], host: hostname(), code, signal, lastOutput })
        )
      } else if (event._tag === "Disconnected" || event._tag === "Exited") serverOf(event.rank).closed = true
    }
    yield* relay(workers.events, pass, () => unreadIn(events))
    const sendAll = Effect.flatMap(outbox.takeAll, ([all]) => Effect.forEach(all, workers.command, { discard: true }))
    fork(Effect.interruptible(Effect.whileLoop({ while: () => true, body: () => sendAll, step: () => {} })))

    const command: LocalWorkers["command"] = (command) => {
      if (command._tag !== "Send" || command.message._tag !== "Drain") return workers.command(command)
      const drain = command.message
      return Effect.sync(() => {
        if (drain.reason === "stop") refusal ??= "the job is stopping"
        for (const server of command.ranks.map(serverOf)) {
          if (drain.reason === "stop" && servers.has(server)) server.drain = drain
          else Object.assign(server, { closed: true }).send(drain)
        }
        dispatch()
      })
    }
    const end = (outcome: Verdict["outcome"] | undefined) =>
      Effect.sync(() => {
        stopped = true
        lose([...own.values()], outcome)
      })
    yield* Effect.addFinalizer(() => end(undefined))
    const stop: LocalWorkers["stop"] = (verdict, grace) =>
      Effect.zipRight(end(verdict.outcome), workers.stop(verdict, grace))
    return { events, command, stop }
  })

  return {
    serve: (group) => ({
      ...group,
      start: (attempt, placement) =>
        Effect.suspend(() => {
          known.size = localShare(attempt).size
          return Effect.flatMap(group.start(attempt, placement), attach)
        })
    }),
    call: (tag, request) =>
      Effect.async((settle) => {
        if (refusal !== undefined) return settle(failure({ tag }, "Stopped", refusal))
        const call: Call = { tag, settle, message: { _tag: "Request", id: ++lastId, ...request } }
        enqueue(call)
        dispatch()
        // Its place on the rank stays taken until the handler has really stopped.
        return Effect.sync(() => {
          call.cancelled = true
          call.server?.send({ _tag: "Cancel", id: call.message.id })
          dequeue(call)
          dispatch()
        })
      }),
    isServed,
    attended: Effect.suspend(() => (isAttended() ? Effect.void : attended.await)),
    refuse: (why) => {
      refusal ??= why
    },
    close: (why) => {
      refusal = why
      failWaiting([...queues.keys()], "Stopped", why)
    }
  }
}
