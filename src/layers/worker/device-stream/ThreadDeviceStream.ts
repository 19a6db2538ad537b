import { Worker } from "node:worker_threads"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import type * as Scope from "effect/Scope"
import { DeviceStream } from "../../../services/DeviceStream.js"
import { summarize } from "../failure.js"
import { makeBacklog } from "./backlog.js"
import { type Backend, makeStream, type Options } from "./synchronizer.js"

export type { Options }

/** It is text so that it needs no file, wherever the library is bundled. esbuild wraps named functions in `__name`. */
const threadSource = `
const { parentPort } = require("node:worker_threads")
const kernels = new Map()
const compile = (source) => new Function("require", "__name", "return (" + source + ")")(require, (fn) => fn)
let queue = Promise.resolve()
parentPort.on("message", ({ id, source, args }) => {
  queue = queue.then(async () => {
    try {
      if (!kernels.has(source)) kernels.set(source, compile(source))
      parentPort.postMessage({ id, value: await kernels.get(source)(...args) })
    } catch (error) {
      const hint = error instanceof ReferenceError ? " (a kernel cannot use variables from around it)" : ""
      parentPort.postMessage({ id, failure: String(error) + hint })
    }
  })
})`

type Answer = { readonly id: number } & ({ readonly value: unknown } | { readonly failure: string })

const makeBackend = (): Backend => {
  const backlog = makeBacklog()
  let current: Worker | undefined

  const startThread = () => {
    const thread = new Worker(threadSource, { eval: true, execArgv: [] })
    const lose = (reason: string) => {
      if (current !== thread) return
      current = undefined
      backlog.drop(reason, { remember: true })
    }
    thread.on("error", (error) => lose(summarize(error)))
    thread.on("exit", (code) => lose(`the stream's thread exited with code ${code}`))
    thread.on("message", (answer: Answer) => {
      backlog.settle(answer.id, answer)
      if (backlog.size() === 0) thread.unref()
    })
    return thread
  }

  return {
    synchronize: backlog.drain,
    submit: (kernel, args, outcome) =>
      Effect.sync(() => {
        const id = backlog.add(outcome)
        try {
          current ??= startThread()
          current.postMessage({ id, source: String(kernel), args })
          current.ref()
        } catch (error) {
          backlog.settle(id, { failure: summarize(error) })
        }
      }),
    discard: (reason) =>
      Effect.sync(() => {
        // Not awaited: a thread inside a system call ends only when the call does. The next work gets a new thread.
        current?.unref()
        void current?.terminate()
        current = undefined
        backlog.drop(reason, { remember: false })
      })
  }
}

export const make = (options: Options = {}): Effect.Effect<DeviceStream["Type"], never, Scope.Scope> =>
  Effect.suspend(() => makeStream(makeBackend(), options))

/** Runs work on a worker thread, so that even a call that blocks can be survived. The thread starts at first use. */
export const layer = (options?: Options): Layer.Layer<DeviceStream> => Layer.scoped(DeviceStream, make(options))
