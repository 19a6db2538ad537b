import { existsSync, statSync } from "node:fs"
import { createServer, type Socket } from "node:net"
import { join } from "node:path"
import * as Deferred from "effect/Deferred"
import * as Effect from "effect/Effect"
import * as FiberSet from "effect/FiberSet"
import { orNothing, readText } from "../../../platform/files.js"
import { listen } from "../../../platform/listen.js"
import { pythonCommand } from "../../spec/environment.js"
import type { Command, Environment, ProcessHost, RankSpec } from "../../spec/launcher.js"
import type { Program } from "../../spec/options.js"
import type { LeftOut } from "./messages.js"
import { fleetingVariables, ownVariables, templateEnvironment, threadsVariable } from "./safety.js"
import { attachTemplate, type Template } from "./template.js"

/** Keeps a template of the job's script in the background. Its failures are reasons for a cold start. */
interface TemplateManager {
  /** What a rank needs in its environment in order to record its imports for the template. */
  readonly recordingEnvironment: (spec: RankSpec) => Environment
  /** Starts a template like these ranks, unless there is one. With `guess`, no rank has run to learn from. */
  readonly prepare: (specs: ReadonlyArray<RankSpec>, guess: boolean) => Effect.Effect<void>
  /** Waits for a template from which these ranks can safely be forked. */
  readonly ready: (specs: ReadonlyArray<RankSpec>) => Effect.Effect<Template, string>
  /** Lets the template work at full speed, since it will soon be needed. */
  readonly hurry: Effect.Effect<void>
  /** Ends warm starts for the job, and frees the template's memory. */
  readonly ruleOut: (reason: string) => void
}

/** Each costs all of a template's imports again. */
const maxSpoiled = 16
const maxDeaths = 3

interface Generation {
  readonly template: Template
  readonly env: Environment
  /** The template that takes over when this one is lost. */
  readonly next: Deferred.Deferred<Generation, string>
}

/** A script in the interpreter's place may treat ranks differently, and would be run only once for all. */
const wrapperUsesRank = (interpreter: string): boolean => {
  const text = orNothing(() => (statSync(interpreter).size < 65_536 ? readText(interpreter) : undefined))
  return text?.startsWith("#!") === true && text.includes("RANK")
}

export const makeTemplateManager = Effect.fnUntraced(function* (
  host: ProcessHost,
  program: Extract<Program, { _tag: "Python" }>,
  note: (message: string) => Effect.Effect<void>
) {
  const fork = yield* FiberSet.makeRuntime()
  const importLog = join(host.folder, "imports")
  const mentioned = new Set<string>()
  let newest: Deferred.Deferred<Generation, string> | undefined
  let current: Template | undefined
  let maintaining = false
  let ruledOut: string | undefined
  let started = 0
  let deaths = 0
  let spoiled = 0

  const ruleOut = (reason: string) => {
    ruledOut ??= reason
    current?.retire()
  }
  /** A package is named once, however many of its modules stay out. */
  const leaveOut = ({ module, reason }: LeftOut) => {
    const [name = module] = module.split(".")
    if (!mentioned.has(name)) fork(note(`${module} stays out of the template for warm restarts: ${reason}`))
    mentioned.add(name)
  }

  const spawn = Effect.fnUntraced(
    function* (command: Command) {
      const [pipes] = yield* host.takePipes(1)
      if (pipes === undefined) return yield* Effect.dieMessage("no pipes were made")
      const process = yield* host.spawn(command, pipes)
      host.spare(process.pid)
      return process
    },
    Effect.mapError(({ cause }) => `the template could not be started: ${cause}`)
  )

  // An interpreter that skipped our `sitecustomize` would run the script itself in place of a template.
  const checkInterpreter = yield* Effect.cached(
    Effect.gen(function* () {
      if (wrapperUsesRank(program.interpreter)) return yield* Effect.fail(`${program.interpreter} reads the rank`)
      const env = { ...templateEnvironment(host.env), REGROUP_IMPORT_LOG: importLog }
      const { exit } = yield* spawn({ command: program.interpreter, args: ["-c", ""], env })
      yield* exit
      if (!existsSync(importLog))
        yield* Effect.fail(`${program.interpreter} does not load sitecustomize from PYTHONPATH`)
    })
  )

  const startTemplate = Effect.fn("Template.start")(function* (specs: ReadonlyArray<RankSpec>, guess: boolean) {
    const address = join(host.folder, `template${started++}`)
    const connected = yield* Deferred.make<Socket>()
    const server = createServer((socket) => Deferred.unsafeDone(connected, Effect.succeed(socket)))
    yield* Effect.mapError(listen(server, { path: address }), ({ message }) => message)
    const env = templateEnvironment(specs[0]?.env ?? host.env)
    const { args, command } = pythonCommand(program)
    const { exit } = yield* spawn({
      command,
      args: [...args, ...(specs[0]?.programArgs ?? [])],
      env: { ...env, REGROUP_TEMPLATE: address }
    })
    const socket = yield* Effect.raceFirst(connected, Effect.zipRight(exit, Effect.fail("the template has died")))

    const variables = {
      ranks: specs.map(({ env }) => env),
      own: ownVariables(specs, host.env),
      fleeting: fleetingVariables
    }
    const template = attachTemplate(host, socket, { _tag: "Prepare", importLog, guess, ...variables }, leaveOut)
    return { template, env, next: yield* Deferred.make<Generation, string>() }
  }, Effect.scoped)

  /** Starts templates until one is lost for another reason than an import to do otherwise. */
  const maintain = Effect.fnUntraced(function* (
    first: Deferred.Deferred<Generation, string>,
    specs: ReadonlyArray<RankSpec>,
    guess: boolean
  ) {
    yield* checkInterpreter
    for (let slot = first; ; ) {
      const generation = yield* startTemplate(specs, guess)
      current = generation.template
      if (ruledOut !== undefined) current.retire()
      yield* Deferred.succeed(slot, generation)
      const loss = yield* current.lost
      slot = newest = generation.next
      if (loss._tag === "Died" && ++deaths === maxDeaths) ruleOut(`the template has died ${deaths} times`)
      if (loss._tag === "Spoiled" && ++spoiled === maxSpoiled) {
        ruleOut(`the template has been made anew ${spoiled} times, the last since ${loss.reason}`)
      }
      if (ruledOut !== undefined) return yield* Effect.fail(ruledOut)
      if (loss._tag !== "Spoiled") return yield* Effect.fail("the template has died")
    }
  })

  const prepare: TemplateManager["prepare"] = Effect.fnUntraced(function* (specs, guess) {
    if (maintaining || ruledOut !== undefined) return
    maintaining = true
    const first = yield* Deferred.make<Generation, string>()
    newest = first
    fork(
      Effect.catchAll(Effect.interruptible(maintain(first, specs, guess)), (reason) => {
        maintaining = false
        return Deferred.fail(newest ?? first, reason)
      })
    )
  })

  const settled = (slot: Deferred.Deferred<Generation, string>): Effect.Effect<Generation, string> =>
    Effect.flatMap(slot, (generation) =>
      Effect.matchEffect(generation.template.settle, {
        onFailure: () => settled(generation.next),
        onSuccess: ({ changed, hidden }) => {
          if (hidden !== null) ruleOut(`the script's own module ${hidden} has the name of one in the template`)
          if (ruledOut !== undefined) return Effect.fail(ruledOut)
          return changed === null ? Effect.succeed(generation) : discard(generation, `${changed} has changed`)
        }
      })
    )
  const latest = Effect.suspend(() => (newest ? settled(newest) : Effect.fail("there is no template yet")))

  /** It waits until `prepare` can start another. */
  const discard = ({ next, template }: Generation, reason: string) =>
    Effect.sync(template.retire).pipe(Effect.zipRight(Effect.ignore(next)), Effect.zipRight(Effect.fail(reason)))

  const ready: TemplateManager["ready"] = Effect.fnUntraced(function* (specs) {
    if (ruledOut !== undefined) return yield* Effect.fail(ruledOut)
    const generation = yield* latest
    if (specs.some(({ env }) => env[threadsVariable] !== generation.env[threadsVariable])) {
      return yield* discard(generation, `OpenMP reads ${threadsVariable} when it is imported, and that has changed`)
    }
    return generation.template
  })

  const manager: TemplateManager = {
    recordingEnvironment: ({ localRank }) =>
      ruledOut === undefined ? { REGROUP_IMPORT_LOG: importLog, REGROUP_SLOT: `${localRank}` } : {},
    prepare,
    ready,
    hurry: Effect.sync(() => current?.hurry()),
    ruleOut
  }
  return manager
})
