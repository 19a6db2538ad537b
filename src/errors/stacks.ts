/**
 * The ranks' stacks on an error of a hang. An attempt's outcome holds them beside its error, and is stored that way.
 * They are put on the error only as it leaves the job, so that nothing stores or sends them twice.
 */
import { BroadcastCollectiveTimeoutError, CollectiveMismatchError, CollectiveTimeoutError } from "./collective.js"
import type { SharedStack } from "./fields.js"
import { formatRanks } from "./format.js"
import { stackOf } from "./frames.js"
import type { JobError } from "./job.js"
import { shorten } from "./shorten.js"
import { SectionTimeoutError, WorkerGroupStartupTimeoutError, WorkerHealthCheckTimeoutError } from "./worker.js"

const limits = { stacks: 16, lines: 200, width: 500 }

const replaceStacks = (error: JobError, stacks: ReadonlyArray<SharedStack> | undefined): JobError => {
  switch (error._tag) {
    case "CollectiveTimeoutError":
      return new CollectiveTimeoutError({ ...error, stacks })
    case "BroadcastCollectiveTimeoutError":
      return new BroadcastCollectiveTimeoutError({ ...error, stacks })
    case "CollectiveMismatchError":
      return new CollectiveMismatchError({ ...error, stacks })
    case "WorkerHealthCheckTimeoutError":
      return new WorkerHealthCheckTimeoutError({ ...error, stacks })
    case "SectionTimeoutError":
      return new SectionTimeoutError({ ...error, stacks })
    case "WorkerGroupStartupTimeoutError":
      return new WorkerGroupStartupTimeoutError({ ...error, stacks })
    default:
      return error
  }
}

export const blamedFirst = (
  stacks: ReadonlyArray<SharedStack>,
  blamed: ReadonlyArray<number>
): ReadonlyArray<SharedStack> => {
  const ranks = new Set(blamed)
  const isBlamed = (shared: SharedStack) => Number(shared.ranks.some((rank) => ranks.has(rank)))
  return stacks.toSorted((a, b) => isBlamed(b) - isBlamed(a))
}

const abridge = ({ ranks, stack }: SharedStack): SharedStack => ({
  ranks,
  stack: shorten(stack.split("\n"), limits.lines)
    .map((line) => line.slice(0, limits.width))
    .join("\n")
})

/** A failed attempt's root cause as the caller gets it: if it is a hang, with the stacks. */
export const withStacks = (failed: {
  readonly error: JobError
  readonly stacks: ReadonlyArray<SharedStack>
}): JobError => {
  const stacks = blamedFirst(failed.stacks, failed.error.ranks).slice(0, limits.stacks).map(abridge)
  const error = replaceStacks(failed.error, stacks)
  const [first] = stacks
  if (error !== failed.error)
    error.stack = stackOf(error, first ? `  ${formatRanks(first.ranks)}:\n${first.stack}` : "")
  return error
}

/** The error as it is stored. */
export const withoutStacks = (error: JobError): JobError =>
  "stacks" in error && error.stacks !== undefined ? replaceStacks(error, undefined) : error
