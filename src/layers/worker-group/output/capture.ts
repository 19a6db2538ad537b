import { closeSync, fstatSync, mkdirSync, openSync, writeFileSync } from "node:fs"
import { dirname, join } from "node:path"
import { readPipe } from "../../platform/readPipe.js"
import { roleOf, substitute } from "../spec/environment.js"
import type { PipePair, RankSpec } from "../spec/launcher.js"
import type { ProcessOptions, StreamsByRank } from "../spec/options.js"
import { Cursor, Feed, Sink } from "./console.js"
import type { OpenLines } from "./lines.js"

type StreamName = keyof PipePair

/** Enough for the stacks that a fatal signal leaves on standard error, and for the last words before them. */
const tailBytes = 64 * 1024

/** Warns of something once in a job, however often it happens. */
export type WarnOnce = (topic: string, message: string) => void

const sameFile = (a: number, b: number) => {
  const [first, second] = [fstatSync(a), fstatSync(b)]
  return first.dev === second.dev && first.ino === second.ino
}

const openConsole = () => {
  const cursor = new Cursor()
  return {
    stdout: { sink: new Sink(process.stdout), cursor: sameFile(1, 2) ? cursor : new Cursor() },
    stderr: { sink: new Sink(process.stderr), cursor }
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

/** Writes a file of the run folder, or warns. */
export const saveFile = (path: string, text: string, warn: WarnOnce): void => {
  const log = openLog(path, "w", warn)
  log.write(Buffer.from(text))
  log.close()
}

/** A failure costs what could not be written, and a warning. Writing goes on if room is made. */
const openLog = (path: string, flags: "a" | "w", warn: WarnOnce) => {
  let fd: number | undefined
  const attempt = (action: () => void) => {
    try {
      action()
    } catch (error) {
      warn("disk", `cannot write ${path} (${error instanceof Error ? error.message : error}); logs will be incomplete`)
    }
  }
  attempt(() => {
    mkdirSync(dirname(path), { recursive: true })
    fd = openSync(path, flags)
  })
  return {
    write: (bytes: Buffer) => attempt(() => fd !== undefined && writeFileSync(fd, bytes)),
    close: () => attempt(() => fd !== undefined && closeSync(fd))
  }
}

/** Copies the lines that hold one of `filters` to a file that all ranks share. */
const openFilter = (path: string, filters: ReadonlyArray<string>, prefix: string, warn: WarnOnce) => {
  const log = openLog(path, "a", warn)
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
  /** Takes the place of the console. */
  readonly lines: OpenLines | undefined
  readonly warn: WarnOnce
  readonly onOutput: () => void
}

const captureStream = (path: string, stream: StreamName, target: OutputTarget) => {
  const { attempt, folder, onOutput, options, spec, warn } = target
  const { localRank, rank } = spec
  const teed = chooses(options.tee, localRank, stream)
  const shown =
    (options.localRanksFilter?.includes(localRank) ?? true) && (teed || !chooses(options.redirects, localRank, stream))
  const names = { role_name: roleOf(options), rank, local_rank: localRank }
  const prefix = teed ? substitute(options.prefixTemplate || "[$role_name$local_rank]:", names) : ""
  const filters = (stream === "stdout" ? options.duplicateStdoutFilters : options.duplicateStderrFilters) ?? []

  const lines = target.lines?.({ rank, attempt, stream })
  const { cursor, sink } = lines ? { sink: new Sink(lines), cursor: undefined } : consoleStream(stream)
  const kept = folder === undefined ? "" : "; the run folder has all of it"
  const onSkip = () => warn("console", `the reader of ${stream} does not keep up, so output is skipped${kept}`)
  const unbroken = { write: (text: string) => sink.write(text) || onSkip(), flush: () => {} }
  const feed =
    !shown || options.output === "discard" ? undefined : cursor ? new Feed(sink, cursor, prefix, onSkip) : unbroken
  const log = folder === undefined ? undefined : openLog(join(folder, `${stream}.log`), "a", warn)
  const filter =
    folder !== undefined && teed && shown && filters.length > 0
      ? openFilter(join(folder, "..", `filtered_${stream}.log`), filters, prefix, warn)
      : undefined

  let tail = ""
  const pipe = readPipe(path, (chunk) => {
    const text = chunk.toString("latin1")
    tail = (tail + text).slice(-tailBytes)
    log?.write(chunk)
    filter?.write(text)
    feed?.write(text)
    onOutput()
    if (feed === undefined || !sink.full) return true
    sink.whenReady(pipe.resume)
    return false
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
  const stdout = captureStream(pipes.stdout, "stdout", target)
  const stderr = captureStream(pipes.stderr, "stderr", target)
  return {
    drain: () => ({ stdout: stdout.drain(), stderr: stderr.drain() }),
    close: () => {
      stdout.close()
      stderr.close()
    }
  }
}
