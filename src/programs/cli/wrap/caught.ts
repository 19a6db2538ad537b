/** The side of a job that `regroup wrap` has caught. */
import { connect } from "node:net"
import { createInterface } from "node:readline"
import * as Effect from "effect/Effect"
import { orNothing, readText } from "../../../layers/platform/files.js"
import { isSignal } from "../../../layers/platform/signals.js"
import { ignoreErrors } from "../../../layers/platform/sockets.js"
import { type Environment, findExecutable } from "../../job/executables.js"
import { keepVerdict } from "../../job/verdictFile.js"
import { takeWrap } from "./environment.js"

/** After `#!` or `env`, or on the line that pip writes for a path that is long or has a space. */
const interpreter = /^(?:#! *(?:\S*\/env +)?|'''exec' +["']?)([^"'\n]*?python[\d.]*)(?=["'\s])/m

/** torchrun gives its ranks its own Python, whichever environment is active. */
const pythonOfTorchrun = (env: Environment) => {
  const torchrun = findExecutable("torchrun", env)
  const named = torchrun && orNothing(() => interpreter.exec(readText(torchrun))?.[1])
  return named && findExecutable(named, env)
}

export const joinWrap = Effect.gen(function* () {
  const { env } = process
  const { options, socket: path, verdictFile } = yield* takeWrap(env)
  const python = env.PYTHON_EXEC || pythonOfTorchrun(env)
  if (python) env.PYTHON_EXEC = python
  // It stays open until this process has gone, which is what `wrap` waits for. A job that cannot connect runs on alone.
  const socket = ignoreErrors(connect(path))
  process.once("exit", (status) => socket.write(`${status}\n`))
  yield* Effect.async<void>((resume) => {
    for (const event of ["connect", "close"]) socket.once(event, () => resume(Effect.void))
  })
  return {
    options,
    subscribers: verdictFile === undefined ? [] : [keepVerdict(verdictFile)],
    /** Run it once the job handles its signals. */
    followSignals: Effect.sync(() => {
      createInterface(socket)
        .on("line", (name) => isSignal(name) && process.kill(process.pid, name))
        .on("error", () => {})
    })
  }
})
