import { describe, expect, it } from "@effect/vitest"
import { Cause, Context, DefaultServices, Effect, Exit, Logger, LogLevel, Option, Tracer } from "effect"
import { launch } from "effect-regroup"
import { traced } from "./telemetry.js"

const module = new URL("telemetry.ts", import.meta.url)

/** Runs a job in an application that has a logger and a tracer of its own. */
const inApplication = <A, E>(job: Effect.Effect<A, E>) =>
  Effect.gen(function* () {
    const [logs, spans] = [[], []]
    const native = Context.get(DefaultServices.liveServices, Tracer.Tracer)
    const tracer = Tracer.make({ ...native, span: (...args) => spans[spans.push(native.span(...args)) - 1] })
    const logger = Logger.make(({ annotations, cause, logLevel, message }) => {
      const failure = Cause.isEmpty(cause) ? undefined : Cause.pretty(cause)
      logs.push({ level: logLevel._tag, message, annotations: Object.fromEntries(annotations), failure })
    })
    const results = yield* job.pipe(
      Effect.annotateLogs({ user: "u1" }),
      Effect.withSpan("request"),
      Effect.withTracer(tracer),
      Logger.withMinimumLogLevel(LogLevel.Debug),
      Effect.provide(Logger.replace(Logger.defaultLogger, logger))
    )
    return { results, logs, spans, span: (name: string) => spans.find((span) => span.name === name) }
  })

const ancestry = (span): Array<string> => [span.name, ...Option.toArray(span.parent).flatMap(ancestry)]

describe.each([
  ["fiber", launch(traced)],
  ["process", launch(module)]
])("a %s worker", (_, job) => {
  it.live("is in the application's trace and logger", () =>
    Effect.gen(function* () {
      const { logs, results, span, spans } = yield* inApplication(job)
      expect(results).toEqual([span("request").traceId])
      const annotations = { user: "u1", rank: 0 }
      expect(logs.filter((log) => "rank" in log.annotations)).toEqual([
        { level: "Debug", message: ["quiet", { n: 1 }], annotations },
        { level: "Warning", message: ["two\nlines"], annotations: { ...annotations, shard: 3 } },
        {
          level: "Error",
          message: ["skipped"],
          annotations,
          failure: expect.stringMatching(/too short.*telemetry\.ts/s)
        }
      ])
      const inner = span("inner")
      expect(ancestry(inner).join(" ")).toMatch(/^inner outer regroup.worker .*request$/)
      expect(Object.fromEntries(inner.attributes)).toMatchObject({ batch: 7 })
      expect(Object.fromEntries(span("regroup.worker").attributes)).toEqual({ rank: 0, attempt: 0, loss: 0.5 })
      expect(inner.events.map(([name]) => name)).toEqual(["two\nlines"])
      expect(Cause.pretty(inner.status.exit.cause)).toContain("BadBatch: too short")
      expect(Exit.isSuccess(span("outer").status.exit)).toBe(true)
      expect(spans.filter(({ status }) => status._tag !== "Ended")).toEqual([])
    })
  )
})

it.live("a process that is killed leaves its last log, and no open span", () =>
  Effect.gen(function* () {
    const { logs, span } = yield* inApplication(launch({ module, args: ["killed"] }, { restart: 1, standby: false }))
    expect(logs.map(({ message }) => message)).toContainEqual(["last words"])
    expect(Exit.isInterrupted(span("doomed").status.exit)).toBe(true)
  })
)

it.live("with the default logger a process prints its own logs, at the application's level", () =>
  Effect.gen(function* () {
    const lines = []
    const job = launch(module, { output: ({ line }) => void lines.push(line) })
    yield* job.pipe(Effect.annotateLogs({ user: "u1" }), Logger.withMinimumLogLevel(LogLevel.Debug))
    expect(lines.join("")).toMatch(/level=DEBUG .*message=quiet .*user=u1/)
  })
)

describe("output", () => {
  const shell = (script: string) => ({ command: "sh", args: ["-c", script] })
  const linesOf = (script: string, options = {}) =>
    Effect.gen(function* () {
      const lines = []
      yield* launch(shell(script), {
        output: (line) =>
          Effect.delay(
            Effect.sync(() => lines.push(line)),
            0
          ),
        ...options
      })
      return lines
    })

  it.live("gets whole lines with their source, and has them all when the job ends", () =>
    Effect.gen(function* () {
      const script = String.raw`printf 'caf\303'; sleep 0.1; printf '\251\r\n\n10%%\r100%%\nend'; echo bad >&2`
      const lines = yield* linesOf(script, { worldSize: 2 })
      const of = (stream: string) => lines.filter((line) => line.rank === 1 && line.stream === stream)
      expect(of("stdout").map(({ line }) => line)).toEqual(["café", "", "100%", "end"])
      expect(of("stderr")).toEqual([{ rank: 1, attempt: 0, stream: "stderr", line: "bad" }])
    })
  )

  it.live("gets an endless line in pieces", () =>
    Effect.gen(function* () {
      const lengths = (yield* linesOf("head -c 9000000 /dev/zero")).map(({ line }) => line.length)
      expect(lengths.reduce((sum, length) => sum + length)).toBe(9_000_000)
      expect(Math.max(...lengths)).toBeLessThan(128 * 1024)
    })
  )

  it.live("goes to the logger, as the trace goes to any command", () =>
    Effect.gen(function* () {
      const { logs, span } = yield* inApplication(launch(shell("echo $TRACEPARENT"), { output: "logger" }))
      const { spanId, traceId } = span("request")
      const annotations = { user: "u1", rank: 0, attempt: 0, stream: "stdout" }
      expect(logs).toContainEqual({ level: "Info", message: [`00-${traceId}-${spanId}-01`], annotations })
    })
  )

  it.live("may throw or never return, and the job still ends, with a warning", () =>
    Effect.gen(function* () {
      const output = ({ line }) => (line === "a" ? Effect.die("no room") : Effect.never)
      const { logs } = yield* inApplication(launch(shell("echo a; echo b"), { output, shutdownTimeout: 200 }))
      expect(logs.map(({ message }) => `${message}`).join("\n")).toMatch(/output failed.*no room.*had not taken/s)
    })
  )

  it.live("that is discarded is still in the error", () =>
    Effect.gen(function* () {
      const error = yield* Effect.flip(launch(shell("echo why >&2; exit 3"), { output: "discard" }))
      expect(error.lastOutput).toContain("why")
      expect((yield* Effect.flip(launch(shell(""), { output: "stdout" }))).message).toContain("output must be")
    })
  )
})
