import { createServer, type Socket } from "node:net"
import { join } from "node:path"
import * as Deferred from "effect/Deferred"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as Fiber from "effect/Fiber"
import * as Option from "effect/Option"
import * as Schema from "effect/Schema"
import { survives } from "../../../services/survivors.js"
import { readFrames } from "../../platform/frames.js"
import { ignoreErrors } from "../../platform/sockets.js"
import { type Assignment, PoolMessage, poolVariables } from "../../worker/pool.js"
import type { Environment, HostedProcess, Launcher, MakeLauncher, RankProcess, RankSpec } from "../spec/launcher.js"

export interface ReuseOptions {
  /** Survivors keep their processes. */
  readonly inPlace: boolean
  /** Processes are started ahead of a restart. The ranks' program must be a Node module. */
  readonly standby: boolean
}

/** A process that was started with the pool's variables (worker/pool.ts), and so may be given another rank. */
interface PooledProcess {
  readonly process: HostedProcess
  readonly loaded: Deferred.Deferred<void>
  /** The connection on which it next waits for a rank. */
  waiting: Deferred.Deferred<Socket>
  env: Environment
  readonly id: string
  gone: boolean
  unspare: () => void
}

const maxMessageBytes = 16 * 1024
const decodeMessage = Schema.decodeUnknownOption(PoolMessage)

const assignment = (before: Environment, after: Environment): Assignment => ({
  set: Object.fromEntries(Object.entries(after).filter(([name, value]) => before[name] !== value)),
  unset: Object.keys(before).filter((name) => !(name in after))
})

/** Gives each rank the best process there is: its own from the last attempt, else a standby, else a new one. */
export const reuseProcesses =
  (options: ReuseOptions): MakeLauncher =>
  (host, cold) =>
    Effect.gen(function* () {
      const job = yield* Effect.scope
      const path = join(host.folder, "pool")
      const pool = new Map<string, PooledProcess>()
      const survivors = new Map<number, PooledProcess>()
      let standbys: ReadonlyArray<PooledProcess> = []
      let preparing: Fiber.Fiber<void> = Fiber.void
      let lastId = 0
      let standbyModule: string | undefined

      const sockets = new Set<Socket>()
      const accept = (socket: Socket) => {
        sockets.add(ignoreErrors(socket).on("close", () => sockets.delete(socket)))
        const receive = (frame: unknown) => {
          const message = Option.getOrUndefined(decodeMessage(frame))
          const pooled = message && pool.get(message.id)
          if (!pooled) return "it is not from a process of the pool"
          standbyModule ??= message.standby
          if (message.state === "loaded") Deferred.unsafeDone(pooled.loaded, Exit.void)
          else Deferred.unsafeDone(pooled.waiting, Exit.succeed(socket))
          return undefined
        }
        readFrames(socket, receive, maxMessageBytes)
      }
      yield* Effect.addFinalizer(() =>
        Effect.sync(() => {
          for (const socket of sockets) socket.destroy()
        })
      )
      if (yield* Effect.isFailure(host.listen(createServer(accept), path))) {
        yield* Effect.logWarning(`restarts will be cold: ${path} could not be opened`)
        return cold
      }

      const envOf = (spec: RankSpec, id: string): Environment => ({
        ...spec.env,
        [poolVariables.socket]: path,
        [poolVariables.id]: id,
        [poolVariables.inPlace]: options.inPlace ? "1" : "0"
      })

      const register = Effect.fnUntraced(function* (process: HostedProcess, id: string, env: Environment) {
        const [loaded, waiting] = [yield* Deferred.make<void>(), yield* Deferred.make<Socket>()]
        const pooled: PooledProcess = { process, loaded, waiting, env, id, gone: false, unspare: () => {} }
        pool.set(id, pooled)
        const forget = Effect.sync(() => {
          pooled.gone = true
          pooled.unspare()
          pool.delete(id)
        })
        yield* Effect.forkIn(Effect.interruptible(Effect.zipRight(process.exit, forget)), job)
        return pooled
      })

      const startStandby = Effect.fnUntraced(function* (module: string, spec: RankSpec) {
        const id = `${++lastId}`
        const env = { ...envOf(spec, id), [poolVariables.standby]: "1" }
        const args = spec.args.toSpliced(spec.args.length - spec.programArgs.length - 1, 0, "--import", module)
        for (const pipes of yield* host.takePipes(1)) {
          const pooled = yield* register(yield* host.spawn({ command: spec.command, args, env }, pipes), id, env)
          pooled.unspare = host.spare(pooled.process.pid)
          standbys = [...standbys, pooled]
        }
      }, Effect.uninterruptible)

      /** It waits for the ranks to load, so as not to compete with them. A program without `runWorker` gets none. */
      const prepareStandbys = Effect.fnUntraced(
        function* (ranks: ReadonlyArray<PooledProcess>, [spec, ...others]: ReadonlyArray<RankSpec>) {
          if (!options.standby || spec === undefined || spec.cpus !== undefined) return
          for (const pooled of ranks) yield* pooled.loaded
          if (standbyModule === undefined) return
          const wanted = options.inPlace ? 1 : 1 + others.length
          for (let have = standbys.length; have < wanted; have++) yield* startStandby(standbyModule, spec)
        },
        Effect.catchAll((error) => Effect.logWarning(`the next restart will be cold: ${error.cause}`))
      )

      /** It does not block: a standby that is still loading is told of its rank once it asks, which still beats a cold start. */
      const assign = (pooled: PooledProcess, spec: RankSpec) =>
        Effect.gen(function* () {
          const socket = yield* pooled.waiting
          pooled.waiting = yield* Deferred.make<Socket>()
          const env = envOf(spec, pooled.id)
          socket.write(`${JSON.stringify(assignment(pooled.env, env))}\n`)
          pooled.env = env
        }).pipe(Effect.interruptible, Effect.forkScoped)

      const asRank = (pooled: PooledProcess, rank: number, warm: boolean): RankProcess => ({
        ...pooled.process,
        warm,
        onTrial: false,
        survives: (verdict) =>
          Effect.gen(function* () {
            if (!options.inPlace || !survives(rank, verdict) || !(yield* Deferred.isDone(pooled.loaded))) return false
            const left = Effect.as(pooled.process.exit, false)
            if (!(yield* Effect.raceFirst(Effect.as(pooled.waiting, true), left))) return false
            pooled.unspare = host.spare(pooled.process.pid)
            survivors.set(rank, pooled)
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

      const start: Launcher["start"] = Effect.fnUntraced(function* (attempt, specs, enrol) {
        yield* Fiber.interrupt(preparing)
        standbys = standbys.filter(({ gone }) => !gone)
        const choices = specs.map((spec) => ({ spec, pooled: takeFor(spec.rank) }))
        for (const { pooled } of choices) pooled?.unspare()
        // The group has shrunk, or its ranks have moved. A survivor whose connection closes releases its layers and exits.
        for (const pooled of survivors.values()) (yield* pooled.waiting).destroy()
        survivors.clear()

        const everyone: Array<PooledProcess> = []
        const take = (spec: RankSpec, pooled: PooledProcess, warm: boolean) => {
          everyone.push(pooled)
          return enrol(spec, asRank(pooled, spec.rank, warm))
        }
        for (const { pooled, spec } of choices) {
          if (pooled === undefined) continue
          yield* assign(pooled, spec)
          yield* take(spec, pooled, true)
        }
        const unfilled = choices.filter(({ pooled }) => pooled === undefined)
        const batch = ++lastId
        const idOf = ({ rank }: RankSpec) => `${batch}.${rank}`
        const coldSpecs = unfilled.map(({ spec }) => ({ ...spec, env: envOf(spec, idOf(spec)) }))
        if (unfilled.length > 0) {
          yield* cold.start(attempt, coldSpecs, (spec, process) =>
            Effect.flatMap(register(process, idOf(spec), spec.env), (pooled) => take(spec, pooled, false))
          )
        }
        preparing = yield* Effect.forkScoped(Effect.interruptible(prepareStandbys(everyone, specs)))
      })

      return { start, decided: () => Effect.asVoid(Fiber.interrupt(preparing)) }
    })
