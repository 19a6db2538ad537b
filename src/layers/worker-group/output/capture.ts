import { hostname } from "node:os"
import { join } from "node:path"
import type { Appender } from "../../platform/appender.js"
import { consoleStreams, isOneStream } from "../../platform/console.js"
import { readPipe } from "../../platform/readPipe.js"
import { roleOf, substitute } from "../spec/environment.js"
import type { PipePair, RankSpec } from "../spec/launcher.js"
import type { ProcessOptions, StreamsByRank } from "../spec/options.js"
import { Cursor, Feed, Sink } from "./console.js"
import type { OpenLines } from "./lines.js"
import type { Logs, WarnOnce } from "./logs.js"

type StreamName = keyof PipePair

/** Enough for the stacks that a fatal signal leaves on standard error, and for the last words before them. */
const tailBytes = 64 * 1024

const openConsole = () => {
  const cursor = new Cursor()
  const { stderr, stdout } = consoleStreams()
  return {
    stdout: { sink: Sink.of(stdout), cursor: isOneStream() ? cursor : new Cursor() },
    stderr: { sink: Sink.of(stderr), cursor }
  }
}

// The process has one console, however many jobs it runs.
let shared: ReturnType<typeof openConsole> | undefined

const consoleStream = (stream: StreamName) => {
  shared ??= openConsole()
  return shared[stream]
}

/** Makes sure that what is written to standard error next starts on a line of its own. */
export const endOpenLine = (): void => shared?.stderr.cursor.breakLine()

/** Copies the lines that hold one of `filters` to a file that all ranks share. */
const openFilter = (log: Appender, filters: ReadonlyArray<string>, prefix: string) => {
  const bytes = (text: string) => Buffer.from(text).toString("latin1")
  const needles = filters.map(bytes)
  let held = ""
  const copy = (lines: ReadonlyArray<string>) => {
    const kept = lines.filter((line) => needles.some((needle) => line.includes(needle)))
    if (kept.length > 0) log.write(Buffer.from(kept.map((line) => `${bytes(prefix)}${line}\n`).join(""), "latin1"))
  }
  return {
    write: (text: string) => {
      const lines = (held + text).split("\n")
      held = lines.pop()?.slice(-tailBytes) ?? ""
      copy(lines)
    },
    close: () => {
      if (held !== "") copy([held])
      log.close()
    }
  }
}

const chooses = (choice: StreamsByRank | undefined, localRank: number, stream: StreamName) =>
  (((typeof choice === "object" ? choice[localRank] : choice) ?? 0) & (stream === "stdout" ? 1 : 2)) !== 0

export interface RankOutput {
  /** Takes in all that the rank has written so far, and gives the end of each stream. */
  readonly drain: () => Readonly<Record<StreamName, string>>
  readonly close: () => void
}

export interface OutputTarget {
  readonly options: ProcessOptions
  readonly spec: RankSpec
  readonly attempt: number
  readonly folder: string | undefined
  readonly logs: Logs | undefined
  /** Takes the place of the console. */
  readonly lines: OpenLines | undefined
  readonly warn: WarnOnce
  readonly onOutput: () => void
  /** Hears when one of the rank's streams is left unread, and when it is read again. */
  readonly onHold: (held: boolean) => void
}

const captureStream = (fifo: string, stream: StreamName, target: OutputTarget) => {
  const { attempt, folder, logs, onHold, onOutput, options, spec, warn } = target
  const { localRank, rank } = spec
  const teed = chooses(options.tee, localRank, stream)
  const shown =
    (options.localRanksFilter?.includes(localRank) ?? true) && (teed || !chooses(options.redirects, localRank, stream))
  const names = { role_name: roleOf(options), rank, local_rank: localRank, hostname: hostname() }
  const prefix = teed ? substitute(options.prefixTemplate || "[$role_name$local_rank]:", names) : ""
  const filters = (stream === "stdout" ? options.duplicateStdoutFilters : options.duplicateStderrFilters) ?? []

  const lines = target.lines?.({ rank, attempt, stream })
  const { cursor, sink } = lines ? { sink: Sink.of(lines), cursor: undefined } : consoleStream(stream)
  const kept = folder === undefined || options.maxLogSize ? "" : "; the run folder has all of it"
  const onSkip = () => warn("console", `the reader of ${stream} does not keep up, so output is skipped${kept}`)
  const unbroken = { write: (text: string) => sink.write(text) || onSkip(), flush: () => {} }
  const feed =
    !shown || options.output === "discard" ? undefined : cursor ? new Feed(sink, cursor, prefix, onSkip) : unbroken
  const path = folder && join(folder, `${stream}.log`)
  const log = path === undefined ? undefined : logs?.open(path, options.maxLogSize)
  const logSink = log && new Sink((text, done) => log.write(Buffer.from(text, "latin1"), done))
  const filter =
    logs && folder !== undefined && teed && shown && filters.length > 0
      ? openFilter(logs.open(join(folder, "..", `filtered_${stream}.log`), options.maxLogSize), filters, prefix)
      : undefined

  let held = false
  const isBehind = (): boolean => {
    const full = [feed && sink, logSink].find((it) => it?.full)
    if (held !== (full !== undefined)) onHold(!held)
    held = full !== undefined
    full?.whenReady(() => isBehind() || pipe.resume())
    return held
  }

  let tail = ""
  const pipe = readPipe(fifo, (chunk) => {
    const text = chunk.toString("latin1")
    tail = (tail + text).slice(-tailBytes)
    if (logSink?.write(text) === false)
      warn("disk-behind", `the disk does not keep up, so output is left out of ${path}`)
    filter?.write(text)
    feed?.write(text)
    onOutput()
    return !held && !isBehind()
  })
  return {
    drain: () => {
      pipe.drain()
      return Buffer.from(tail, "latin1").toString()
    },
    close: () => {
      pipe.close()
      feed?.flush()
      lines?.end()
      filter?.close()
      log?.close()
    }
  }
}

/** Reads a rank's streams into its logs and onto the console. It throws if the pipes cannot be opened. */
export const captureOutput = (pipes: PipePair, target: OutputTarget): RankOutput => {
  let holds = 0
  const onHold = (held: boolean) => {
    holds += held ? 1 : -1
    if (holds === Number(held)) target.onHold(held)
  }
  const stdout = captureStream(pipes.stdout, "stdout", { ...target, onHold })
  const stderr = captureStream(pipes.stderr, "stderr", { ...target, onHold })
  return {
    drain: () => ({ stdout: stdout.drain(), stderr: stderr.drain() }),
    close: () => {
      stdout.close()
      stderr.close()
    }
  }
}
