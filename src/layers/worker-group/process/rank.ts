import { join } from "node:path"
import type { WorkerMessage } from "../../../services/Protocol.js"
import { type RankOutput, saveFile, type WarnOnce } from "../output/capture.js"
import type { RankFiles } from "../spec/environment.js"
import type { RankProcess } from "../spec/launcher.js"
import type { PythonProcess } from "./pythonProcess.js"

/** One local rank of a running attempt. */
export interface Rank {
  readonly rank: number
  readonly process: RankProcess
  readonly files: RankFiles
  readonly output: RankOutput
  /** Tells the watchdog that it has printed or logged. */
  readonly onOutput: () => void
  /** Those who wait for something that the rank may say. */
  readonly listeners: Set<(message: WorkerMessage, pid: number | undefined) => void>
  /** The process that has said its last words, and so should be exiting by itself. */
  leaving: number | undefined
  /** Those words were an uncaught exception. */
  raised?: boolean
  /** The process that catches SIGTERM only for the sake of `should_stop`. */
  trapping?: number | undefined
  /** Its Python processes that have connected, by pid. */
  readonly pythons: Map<number, PythonProcess>
  exited: boolean
}

export const saveStack = ({ files }: Rank, stack: string, warn: WarnOnce): void => {
  if (files.folder !== undefined) saveFile(join(files.folder, "stack.txt"), `${stack.trimEnd()}\n`, warn)
}
