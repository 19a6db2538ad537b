import { join } from "node:path"
import { root } from "../support/job.js"

export const script = join(root, "test/causes/faults.py")

/** The verdicts on two of its faults, which are the same on every torch. */
export const badBatch = /failed with IndexError: no such token \(at faults\.py:\d+, bad_batch, caught by the script\)$/
export const inWorker = /IndexError: no such token \(at faults\.py:\d+, bad_batch, in DataLoader worker process 1\)$/
