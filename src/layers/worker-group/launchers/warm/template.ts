import type { Socket } from "node:net"
import { constants } from "node:os"
import * as Deferred from "effect/Deferred"
import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import * as Fiber from "effect/Fiber"
import * as FiberId from "effect/FiberId"
import * as Schema from "effect/Schema"
import type { WorkerGroupStartupFailedError } from "../../../../errors/worker.js"
import { readFrames } from "../../../platform/frames.js"
import { processInfo } from "../../../platform/procfs.js"
import { signal } from "../../../platform/signals.js"
import { ignoreErrors } from "../../../platform/sockets.js"
import {
  assignPipes,
  type Enrol,
  type ExitStatus,
  type HostedProcess,
  type ProcessHost,
  type RankSpec
} from "../../spec/launcher.js"
import { startupFailure } from "../../spec/startupFailure.js"
import { type LeftOut, type Prepare, Report, type Request, type Settled, type Spoiled } from "./messages.js"

/** Why a template is of no more use. */
type Loss = Spoiled | { readonly _tag: "Died" } | { readonly _tag: "Retired" }

/** The supervisor's hold on one template process. */
export interface Template {
  /** Has it finish its imports at full speed, and waits for that. */
  readonly settle: Effect.Effect<Settled, Loss>
  /** The same, without waiting. */
  readonly hurry: () => void
  /** Forks that were asked for are enrolled even if this is interrupted, since they may be running by then. */
  readonly fork: (
    specs: ReadonlyArray<RankSpec>,
    enrol: (spec: RankSpec, process: HostedProcess) => ReturnType<Enrol>
  ) => Effect.Effect<void, WorkerGroupStartupFailedError>
  readonly lost: Effect.Effect<Loss>
  /** Ends it. Ranks that it has forked live on, and their exits are still reported. */
  readonly retire: () => void
}

const decode = Schema.decodeUnknownEither(Report)

const statusOf = (status: number): ExitStatus => {
  if (status >= 0) return { code: status, signal: null }
  const name = Object.entries(constants.signals).find(([, number]) => number === -status)?.[0]
  return { code: null, signal: name ?? `signal ${-status}` }
}

/** With its template and the template's parent both gone, a rank's end can be seen, but not its exit status. */
const vanishing = Effect.fnUntraced(function* (pid: number) {
  while (processInfo(pid) !== undefined) yield* Effect.sleep("100 millis")
  return { code: null, signal: null }
})

/** Forking takes milliseconds a rank. */
const forkTime = (ranks: number) => 30_000 + 1000 * ranks

export const attachTemplate = (
  host: ProcessHost,
  socket: Socket,
  prepare: Prepare,
  onLeftOut: (report: LeftOut) => void = () => {}
): Template => {
  const make = <A>() => Deferred.unsafeMake<A>(FiberId.none)
  const lost = make<Loss>()
  const lose = (loss: Loss) => Deferred.unsafeDone(lost, Effect.succeed(loss))
  const exits = new Map<number, Deferred.Deferred<ExitStatus | undefined>>()
  const settling: Array<Deferred.Deferred<Settled>> = []
  const forking: Array<Deferred.Deferred<ReadonlyArray<Omit<HostedProcess, "pipes">>>> = []
  let pid: number | undefined
  let retired = false

  const send = (request: Request) => void socket.write(`${JSON.stringify(request)}\n`)
  const answer = <A>(waiting: Array<Deferred.Deferred<A>>, value: A) => {
    const first = waiting.shift()
    if (first !== undefined) Deferred.unsafeDone(first, Effect.succeed(value))
  }
  const ask = <A>(waiting: Array<Deferred.Deferred<A>>, request: Request): Effect.Effect<A, Loss> =>
    Effect.suspend(() => {
      const answered = make<A>()
      waiting.push(answered)
      send(request)
      return Effect.raceFirst(answered, Effect.flip(lost))
    })

  const follow = (pid: number) => {
    const exit = make<ExitStatus | undefined>()
    exits.set(pid, exit)
    return { pid, exit: Effect.flatMap(exit, (status) => (status ? Effect.succeed(status) : vanishing(pid))) }
  }

  const retire = () => {
    retired = true
    lose({ _tag: "Retired" })
    if (pid !== undefined) signal(pid, "SIGKILL")
  }

  const hear = (report: Report) => {
    switch (report._tag) {
      case "Hello":
        pid = report.pid
        return retired && retire()
      case "LeftOut":
        return onLeftOut(report)
      case "Spoiled":
        return lose(report)
      case "Settled":
        return answer(settling, report)
      case "Forked":
        return answer(forking, report.pids.map(follow))
      case "Exited": {
        const exit = exits.get(report.pid)
        exits.delete(report.pid)
        if (exit !== undefined) return Deferred.unsafeDone(exit, Effect.succeed(statusOf(report.status)))
        if (report.pid !== pid) return
        pid = undefined
        return lose({ _tag: "Died" })
      }
    }
  }

  readFrames(ignoreErrors(socket), (frame) =>
    Either.match(decode(frame), { onLeft: () => "not a report", onRight: (report) => void hear(report) })
  )
  socket.on("close", () => {
    pid = undefined
    lose({ _tag: "Died" })
    for (const exit of exits.values()) Deferred.unsafeDone(exit, Effect.succeed(undefined))
  })
  // Exits must be heard until the last teardown is over, and then must not keep the supervisor alive.
  socket.unref()
  send(prepare)

  const fork: Template["fork"] = Effect.fn("Template.fork")(function* (specs, enrol) {
    const assigned = yield* assignPipes(host, specs)
    const ranks = assigned.map(({ pipes, spec: { args, command, cpus, env, programArgs } }) => ({
      ...pipes,
      env,
      // Past `taskset -c LIST`, which replaces itself.
      command: [command, ...args].slice(cpus ? 3 : 0),
      args: programArgs,
      cpus: cpus ?? []
    }))
    const enrolAll = (forked: ReadonlyArray<Omit<HostedProcess, "pipes">>) =>
      Effect.forEach(assigned, ({ pipes, spec }, index) =>
        forked[index] ? enrol(spec, { ...forked[index], pipes }) : Effect.void
      )
    yield* ask(forking, { _tag: "Fork", ranks }).pipe(
      Effect.timeout(forkTime(specs.length)),
      Effect.onError(() => Effect.sync(() => pid !== undefined && signal(pid, "SIGKILL"))),
      Effect.mapError(() => startupFailure("the template ended, or hung, while it was forking the ranks")),
      Effect.flatMap(enrolAll),
      // In a fiber of its own, where the timeout still works.
      Effect.interruptible,
      Effect.forkDaemon,
      Effect.flatMap(Fiber.join),
      Effect.uninterruptible
    )
  })

  const hurry = () => send({ _tag: "Hurry" })
  return { settle: ask(settling, { _tag: "Settle" }), hurry, fork, lost: Deferred.await(lost), retire }
}
