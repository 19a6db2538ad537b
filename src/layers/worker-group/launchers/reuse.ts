import { createServer, type Socket } from "node:net"
import { join } from "node:path"
import * as Deferred from "effect/Deferred"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as Fiber from "effect/Fiber"
import * as Schema from "effect/Schema"
import type { Attempt } from "../../../services/Attempt.js"
import { survives } from "../../../services/survivors.js"
import { frameParser } from "../../platform/frames.js"
import { type Admission, lobbyVariables, Visit } from "../../worker/pool.js"
import type { Environment, HostedProcess, Launcher, MakeLauncher, RankProcess, RankSpec } from "../spec/launcher.js"

export interface ReuseOptions {
  /** Survivors keep their processes. */
  readonly inPlace: boolean
  /** Processes are started ahead of a restart. The ranks' program must be a Node module. */
  readonly standby: boolean
}

/** A process that knows the way to the lobby. */
interface Guest {
  readonly process: HostedProcess
  readonly loaded: Deferred.Deferred<void>
  /** Its next visit to wait for a rank. */
  waiting: Deferred.Deferred<Socket>
  env: Environment
  readonly ticket: string
  gone: boolean
  unspare: () => void
}

const admission = (before: Environment, after: Environment): Admission => ({
  set: Object.fromEntries(Object.entries(after).filter(([name, value]) => before[name] !== value)),
  unset: Object.keys(before).filter((name) => !(name in after))
})

/** Gives each rank the best process there is: its own from the last attempt, else a standby, else a new one. */
export const reuseProcesses =
  (options: ReuseOptions): MakeLauncher =>
  (host, cold) =>
    Effect.gen(function* () {
      const job = yield* Effect.scope
      const path = join(host.folder, "lobby")
      const guests = new Map<string, Guest>()
      const survivors = new Map<number, Guest>()
      let standbys: ReadonlyArray<Guest> = []
      let preparing: Fiber.Fiber<void> = Fiber.void
      let tickets = 0
      let standbyModule: string | undefined

      const sockets = new Set<Socket>()
      const welcome = (socket: Socket) => {
        sockets.add(socket)
        const parse = frameParser((frame) => {
          const guest = Schema.is(Visit)(frame) && guests.get(frame.ticket)
          if (!guest) return "an unknown visitor"
          standbyModule ??= frame.standby
          if (frame.state === "loaded") Deferred.unsafeDone(guest.loaded, Exit.void)
          else Deferred.unsafeDone(guest.waiting, Exit.succeed(socket))
          return undefined
        }, 16 * 1024)
        socket.on("data", (chunk) => parse(chunk) === undefined || socket.destroy())
        socket.on("error", () => {}).on("close", () => sockets.delete(socket))
      }
      const open = yield* Effect.acquireRelease(
        Effect.async<ReturnType<typeof createServer>>((resume) => {
          const server = createServer(welcome)
          server.on("error", () => resume(Effect.succeed(server))).listen(path, () => resume(Effect.succeed(server)))
        }),
        (server) =>
          Effect.sync(() => {
            server.close()
            for (const socket of sockets) socket.destroy()
          })
      )
      if (!open.listening) {
        yield* Effect.logWarning(`restarts will be cold: ${path} could not be opened`)
        return cold
      }

      const envOf = (spec: RankSpec, ticket: string): Environment => ({
        ...spec.env,
        [lobbyVariables.socket]: path,
        [lobbyVariables.ticket]: ticket,
        [lobbyVariables.inPlace]: options.inPlace ? "1" : "0"
      })

      const register = Effect.fnUntraced(function* (process: HostedProcess, ticket: string, env: Environment) {
        const [loaded, waiting] = [yield* Deferred.make<void>(), yield* Deferred.make<Socket>()]
        const guest: Guest = { process, loaded, waiting, env, ticket, gone: false, unspare: () => {} }
        guests.set(ticket, guest)
        const forget = Effect.sync(() => {
          guest.gone = true
          guest.unspare()
          guests.delete(ticket)
        })
        yield* Effect.forkIn(Effect.interruptible(Effect.zipRight(process.exit, forget)), job)
        return guest
      })

      const startStandby = Effect.fnUntraced(function* (module: string, spec: RankSpec) {
        const ticket = `${++tickets}`
        const env = { ...envOf(spec, ticket), [lobbyVariables.standby]: "1" }
        const args = spec.args.toSpliced(spec.args.length - spec.programArgs.length - 1, 0, "--import", module)
        for (const outlet of yield* host.outlets(1)) {
          const guest = yield* register(yield* host.spawn({ command: spec.command, args, env }, outlet), ticket, env)
          guest.unspare = host.spare(guest.process.pid)
          standbys = [...standbys, guest]
        }
      }, Effect.uninterruptible)

      /** It waits for the ranks to load, so as not to compete with them. A program without `runWorker` gets none. */
      const prepareStandbys = Effect.fnUntraced(
        function* (ranks: ReadonlyArray<Guest>, [spec, ...others]: ReadonlyArray<RankSpec>) {
          if (!options.standby || spec === undefined || spec.cpus !== undefined) return
          for (const guest of ranks) yield* guest.loaded
          if (standbyModule === undefined) return
          const wanted = options.inPlace ? 1 : 1 + others.length
          for (let have = standbys.length; have < wanted; have++) yield* startStandby(standbyModule, spec)
        },
        Effect.catchAll((error) => Effect.logWarning(`the next restart will be cold: ${error.cause}`))
      )

      /** A standby that is still loading has a head start all the same, so its rank waits for it in the lobby. */
      const admit = (guest: Guest, spec: RankSpec) =>
        Effect.gen(function* () {
          const socket = yield* guest.waiting
          guest.waiting = yield* Deferred.make<Socket>()
          const env = envOf(spec, guest.ticket)
          socket.write(`${JSON.stringify(admission(guest.env, env))}\n`)
          guest.env = env
        }).pipe(Effect.interruptible, Effect.forkScoped)

      const asRank = (guest: Guest, rank: number, warm: boolean): RankProcess => ({
        ...guest.process,
        warm,
        onTrial: false,
        survives: (verdict) =>
          Effect.gen(function* () {
            if (!options.inPlace || !survives(rank, verdict) || !(yield* Deferred.isDone(guest.loaded))) return false
            const left = Effect.as(guest.process.exit, false)
            if (!(yield* Effect.raceFirst(Effect.as(guest.waiting, true), left))) return false
            guest.unspare = host.spare(guest.process.pid)
            survivors.set(rank, guest)
            return true
          })
      })

      const takeFor = (rank: number) => {
        const survivor = survivors.get(rank)
        survivors.delete(rank)
        if (survivor?.gone === false) return survivor
        const [standby, ...rest] = standbys
        standbys = rest
        return standby
      }

      const start: Launcher["start"] = Effect.fnUntraced(function* (attempt: Attempt, specs: ReadonlyArray<RankSpec>) {
        yield* Fiber.interrupt(preparing)
        standbys = standbys.filter(({ gone }) => !gone)
        const seats = specs.map((spec) => ({ spec, guest: takeFor(spec.rank), ticket: `${++tickets}` }))
        // The group has shrunk, or its ranks have moved. A closed lobby door makes a process release its layers and end.
        for (const guest of survivors.values()) (yield* guest.waiting).destroy()
        survivors.clear()

        const ranks = new Map<RankSpec, { readonly guest: Guest; readonly warm: boolean }>()
        for (const { guest, spec } of seats) {
          if (guest === undefined) continue
          guest.unspare()
          yield* admit(guest, spec)
          ranks.set(spec, { guest, warm: true })
        }
        const empty = seats.filter(({ guest }) => guest === undefined)
        const coldSpecs = empty.map(({ spec, ticket }) => ({ ...spec, env: envOf(spec, ticket) }))
        const started = empty.length === 0 ? [] : yield* cold.start(attempt, coldSpecs)
        for (const [index, { spec, ticket }] of empty.entries()) {
          const process = started[index]
          if (process) ranks.set(spec, { guest: yield* register(process, ticket, envOf(spec, ticket)), warm: false })
        }

        const everyone = [...ranks.values()].map(({ guest }) => guest)
        preparing = yield* Effect.forkScoped(Effect.interruptible(prepareStandbys(everyone, specs)))
        return specs.flatMap((spec) => {
          const seat = ranks.get(spec)
          return seat === undefined ? [] : [asRank(seat.guest, spec.rank, seat.warm)]
        })
      })

      return { start, decided: () => Effect.asVoid(Fiber.interrupt(preparing)) }
    })
