/** The arguments of `launch` and `start`, as the core takes them. */
import * as Effect3 from "effect/Effect"
import * as Context from "effect4/Context"
import * as Duration from "effect4/Duration"
import * as Effect from "effect4/Effect"
import * as Option from "effect4/Option"
import * as Predicate from "effect4/Predicate"
import * as Record from "effect4/Record"
import * as Schedule from "effect4/Schedule"
import { WorkerGroupStartupFailedError } from "../../errors/worker.js"
import type { AnyWorker } from "../../programs/launch/job.js"
import type * as CoreLaunch from "../../programs/launch/options.js"
import { allSettings } from "../../services/Settings.js"
import { Time } from "../../services/settings/forms.js"
import { schemaToCore } from "../bridge/codecs.js"
import { NativeContext } from "../bridge/contexts.js"
import { eventsFromCore } from "../bridge/events.js"
import { scheduleToCore } from "../bridge/schedules.js"
import { toCore } from "../bridge/toCore.js"
import { rendezvousToCore } from "../rendezvous/coreLayers.js"
import { Rendezvous } from "../rendezvous/Rendezvous.js"
import { Collective } from "../services.js"
import type { OutputLine, WorkerProgram } from "../shapes.js"
import { workerToCore } from "../worker/workerToCore.js"
import type { AnyOptions, Output, Schemas } from "./options.js"

const times = new Set(allSettings.flatMap(({ form, option }) => (form.takes === Time.takes ? [option] : [])))

/** The core reads text and numbers itself, and refuses whatever stays as it was. */
const timeToCore = (input: unknown) =>
  input === "Infinity" || Predicate.isObject(input)
    ? Option.match(Duration.fromInput(input), { onSome: Duration.toMillis, onNone: () => input })
    : input

const outputToCore = (output: Output | undefined) =>
  typeof output !== "function"
    ? output
    : (line: OutputLine) => {
        const handled = output(line)
        return Effect.isEffect(handled) ? toCore(handled) : Effect3.void
      }

export const schemasToCore = ({ error, success }: Schemas<unknown, unknown>) => ({
  success: success && schemaToCore(success),
  error: error && schemaToCore(error)
})

const refuse = (cause: string) => Effect3.fail(new WorkerGroupStartupFailedError({ ranks: [], cause }))

/** The layer compiles when it is provided to `launch`, as any layer does, but only the option is read. */
const warnIfUnread = Effect3.flatMap(NativeContext, (context) =>
  Option.isSome(Context.getOption(context, Rendezvous)) && Option.isNone(Context.getOption(context, Collective))
    ? Effect3.logWarning(
        `the job does not use the ${Rendezvous.key} in its context: give the layer as the option rendezvous`
      )
    : Effect3.void
)

export const argumentsToCore = (
  worker: Effect.Effect<unknown, unknown, unknown> | WorkerProgram,
  { observe, output, rendezvous, restart, workerLayer, ...options }: AnyOptions
): Effect3.Effect<readonly [AnyWorker, CoreLaunch.AnyOptions], WorkerGroupStartupFailedError> => {
  const foreign = ["devices", "workerGroup"].find((name) => Reflect.get(options, name) !== undefined)
  if (foreign !== undefined) return refuse(`effect-regroup/v4 has no option ${foreign}`)
  if (Effect3.isEffect(worker)) return refuse('the worker is of Effect 3: import launch from "effect-regroup"')
  const inFibers = Effect.isEffect(worker)
  if (!inFibers && workerLayer !== undefined) {
    return refuse("a workerLayer cannot reach another process: give it to runWorker")
  }
  // The core checks each setting as it would one from JavaScript.
  const settings: object = Record.map<string, unknown, unknown>(options, (input, name) =>
    times.has(name) ? timeToCore(input) : input
  )
  const converted: CoreLaunch.AnyOptions = {
    ...settings,
    ...schemasToCore(options),
    restart: Schedule.isSchedule(restart) ? scheduleToCore(restart, { rewinds: rendezvous !== undefined }) : restart,
    rendezvous: rendezvous && rendezvousToCore(rendezvous),
    observe: observe && ((events) => toCore(observe(eventsFromCore(events)))),
    output: outputToCore(output)
  }
  const given = [inFibers ? workerToCore(worker, workerLayer) : worker, converted] as const
  return rendezvous === undefined ? Effect3.as(warnIfUnread, given) : Effect3.succeed(given)
}
