import { performance } from "node:perf_hooks"
import { MessageChannel, receiveMessageOnPort, Worker } from "node:worker_threads"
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
const { workerData: port } = require("node:worker_threads")
port.postMessage({ started: true })
process.on("exit", (code) => port.postMessage({ code }))
const kernels = new Map()
const compile = (source) => new Function("require", "__name", "return (" + source + ")")(require, (fn) => fn)
let queue = Promise.resolve()
port.on("message", ({ id, source, args }) => {
  queue = queue.then(async () => {
    try {
      if (!kernels.has(source)) kernels.set(source, compile(source))
      port.postMessage({ id, value: await kernels.get(source)(...args) })
    } catch (error) {
      const hint = error instanceof ReferenceError ? " (a kernel cannot use variables from around it)" : ""
      port.postMessage({ id, failure: String(error) + hint })
    }
  })
})`

type Message =
  | { readonly started: true }
  | { readonly code: number }
  | ({ readonly id: number } & ({ readonly value: unknown } | { readonly failure: string }))

/** Under a clock that stands still: the real time for a thread to start, and for a kernel to end. */
const patienceMillis = { start: 20_000, kernel: 2000 }

const pause = (millis: number) => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, millis)

const makeBackend = (): Backend => {
  const backlog = makeBacklog()
  let current: ReturnType<typeof startThread> | undefined

  const startThread = () => {
    const { port1: port, port2 } = new MessageChannel()
    const worker = new Worker(threadSource, { eval: true, execArgv: [], workerData: port2, transferList: [port2] })
    let started = false
    let activeAt = performance.now()

    const lose = (reason: string) => {
      if (current?.worker !== worker) return
      current = undefined
      backlog.drop(reason, { remember: true })
    }
    const exited = (code: number) => lose(`the stream's thread exited with code ${code}`)
    const hear = (message: Message) => {
      started = true
      activeAt = performance.now()
      if ("id" in message) backlog.settle(message.id, message)
      // With 1, an uncaught error may follow, which says more.
      else if ("code" in message && message.code !== 1) exited(message.code)
      if (backlog.size() === 0) worker.unref()
    }
    /** Takes the messages that the event loop has yet to deliver. */
    const receive = () => {
      for (let next = receiveMessageOnPort(port); next; next = receiveMessageOnPort(port)) hear(next.message)
    }
    worker.on("error", (error) => {
      receive()
      lose(summarize(error))
    })
    worker.on("exit", (code) => {
      receive()
      exited(code)
    })
    port.on("message", hear).unref()

    const post = (work: object) => {
      port.postMessage(work)
      activeAt = performance.now()
      worker.ref()
    }
    const isOverdue = () => performance.now() - activeAt > patienceMillis[started ? "kernel" : "start"]
    return { worker, post, receive, isOverdue }
  }

  return {
    synchronize: backlog.drain,
    // A test's clock jumps ahead as soon as the fibers wait, and knows nothing of threads. Only blocking holds it back.
    // A real clock has moved by the next reading, so it never comes to that.
    catchUp: Effect.map(Effect.clock, (clock) => {
      const now = clock.unsafeCurrentTimeNanos()
      while (current !== undefined && backlog.size() > 0 && clock.unsafeCurrentTimeNanos() === now) {
        pause(0.1)
        current.receive()
        if (current?.isOverdue()) return
      }
    }),
    submit: (kernel, args, outcome) =>
      Effect.sync(() => {
        const id = backlog.add(outcome)
        try {
          current ??= startThread()
          current.post({ id, source: String(kernel), args })
        } catch (error) {
          backlog.settle(id, { failure: summarize(error) })
        }
      }),
    discard: (reason) =>
      Effect.sync(() => {
        // Not awaited: a thread inside a system call ends only when the call does. The next work gets a new thread.
        current?.worker.unref()
        void current?.worker.terminate()
        current = undefined
        backlog.drop(reason, { remember: false })
      })
  }
}

export const make = (options: Options = {}): Effect.Effect<DeviceStream["Type"], never, Scope.Scope> =>
  Effect.suspend(() => makeStream(makeBackend(), options))

/**
 * Runs work on a worker thread, so that even a call that blocks can be survived. The thread starts at first use. Under
 * `TestClock`, a kernel that ends within 2 real seconds takes no time.
 */
export const layer = (options?: Options): Layer.Layer<DeviceStream> => Layer.scoped(DeviceStream, make(options))
