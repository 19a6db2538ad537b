import { fstatSync, writeFile } from "node:fs"
import { Writable } from "node:stream"
import { promisify } from "node:util"
import { onDisk } from "./files.js"

type Streams = Readonly<Record<"stdout" | "stderr", Writable>>

/** Whether standard output and standard error lead to the same terminal, file or pipe. */
export const isOneStream = (): boolean => {
  const [first, second] = [fstatSync(1), fstatSync(2)]
  return first.dev === second.dev && first.ino === second.ino
}

const writeAll = promisify(writeFile)

/** Node writes to a pipe in the background, but holds the event loop for a terminal or a file. */
const inBackground = (stream: NodeJS.WriteStream & { readonly fd: number }): Writable =>
  stream.isTTY || fstatSync(stream.fd).isFile()
    ? new Writable({
        writev: (chunks, done) => {
          const next = () => done()
          onDisk(writeAll(stream.fd, Buffer.concat(chunks.map(({ chunk }) => chunk)))).then(next, next)
        }
      })
    : stream

let streams: Streams | undefined

/** Where a job's text goes. */
export const consoleStreams = (): Streams => streams ?? process

/** For a process that does nothing but run a job: from now on, a paused terminal or a stalled log file does not stop it. */
export const writeInBackground = (): void => {
  const stdout = inBackground(process.stdout)
  streams = { stdout, stderr: stdout !== process.stdout && isOneStream() ? stdout : inBackground(process.stderr) }
}
