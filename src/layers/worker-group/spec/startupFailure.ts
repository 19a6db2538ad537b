import { WorkerGroupStartupFailedError } from "../../../errors/worker.js"

const describe = (cause: unknown): string => {
  if (!(cause instanceof Error)) return String(cause)
  return "code" in cause && cause.code === "EMFILE"
    ? "too many open files. Each rank takes seven: raise the limit that `ulimit -Hn` shows"
    : cause.message
}

export const startupFailure = (cause: unknown, ranks: ReadonlyArray<number> = []): WorkerGroupStartupFailedError =>
  new WorkerGroupStartupFailedError({ ranks, cause: describe(cause) })
