import * as Clock from "effect/Clock"
import * as Console from "effect/Console"
import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import { writeInBackground } from "../../../layers/platform/console.js"
import { Shutdown } from "../../../services/Shutdown.js"
import type { Main } from "../commands.js"
import { execute } from "../run/execute.js"
import { help } from "../run/help.js"
import { makePlan } from "../run/plan.js"
import { split } from "../run/split.js"
import { watchTimeLimit } from "../run/timeLimit.js"
import { version } from "../version.js"

const joinWrap = Effect.flatMap(
  Effect.promise(() => import("../wrap/caught.js")),
  (caught) => caught.joinWrap
)

export const main: Main = Effect.fnUntraced(function* (args) {
  const parsed = split(args)
  const asks = (key: string) => Either.isRight(parsed) && parsed.right.given.has(key)
  if (asks("help")) return yield* Console.log(help())
  if (asks("version")) return yield* Console.log(version())
  // A job that is refused has been caught too.
  const wrap = process.env.REGROUP_WRAP ? yield* joinWrap : undefined
  const { given, rest } = yield* parsed
  const line = { rest, given: new Map([...given, ...(wrap?.options ?? [])]) }
  const plan = yield* makePlan(line, process.env, new Date(yield* Clock.currentTimeMillis))
  writeInBackground()
  const { afterStop, requests } = yield* watchTimeLimit(plan.flags)
  if (wrap) yield* wrap.followSignals
  yield* Effect.provideService(execute(plan, afterStop, wrap?.subscribers ?? []), Shutdown, requests)
}, Effect.scoped)
