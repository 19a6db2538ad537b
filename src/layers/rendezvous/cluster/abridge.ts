import * as Option from "effect/Option"
import * as Predicate from "effect/Predicate"
import { StoreLostError } from "../../../errors/cluster.js"
import type { Verdict } from "../../../services/Attempt.js"
import { end, fatal } from "./membership.js"
import { type Job, stored } from "./records.js"

/* Makes verdicts and records fit the store. By default etcd refuses a request above 1.5 MiB. */

/** Every node gets a copy, and the record of a job that has ended has it twice. */
const verdictBytes = 256 * 1024
/** For a store that has refused a record as too large. */
const fallbackBytes = [32 * 1024, 2 * 1024]

const lengths = [8192, 4096, 2048, 1024, 512, 256, 128, 64]
/** From the mildest cut to the hardest. Lists of ranks go last, and among them that of the blamed. */
const cuts = [
  ...lengths.map((keep) => ({ keep, ranks: "kept" as const })),
  ...lengths.map((keep) => ({ keep, ranks: "blamed" as const })),
  ...lengths.map((keep) => ({ keep, ranks: "cut" as const }))
]

/** Whether a stack, or another entry of a list, is about one of these ranks. */
const concerns = (item: unknown, ranks: ReadonlySet<unknown>) =>
  Predicate.hasProperty(item, "ranks") && Array.isArray(item.ranks)
    ? item.ranks.some((rank) => ranks.has(rank))
    : Predicate.hasProperty(item, "rank") && ranks.has(item.rank)

const cut = (text: string, { keep, ranks }: (typeof cuts)[number], blamed: ReadonlySet<unknown>) =>
  JSON.stringify(JSON.parse(text), function (this: object, key, value: unknown) {
    if (key === "error" && "traceback" in this && JSON.stringify(value).length > keep) return undefined
    if (typeof value === "string" && value.length > 2 * keep) return `${value.slice(0, keep)} […] ${value.slice(-keep)}`
    if (!Array.isArray(value)) return value
    if (typeof value[0] === "number")
      return ranks === "kept" || (ranks === "blamed" && "_tag" in this && key === "ranks")
        ? value
        : value.slice(0, keep)
    const most = Math.min(16, keep / 16)
    if (value.length <= most) return value
    const [about, others] = [true, false].map((is) => value.filter((item) => concerns(item, blamed) === is))
    const first = about?.slice(0, Math.max(most / 2, most - (others?.length ?? 0))) ?? []
    return [...first, ...(others ?? [])].slice(0, most)
  })

/** The verdict as the store will hold it: without results, and with its long texts and lists cut until it fits. */
export const abridge = (verdict: Verdict, bytes = verdictBytes): Verdict => {
  const { outcome } = verdict
  if (outcome._tag === "Succeeded") return { ...verdict, outcome: { _tag: "Succeeded", results: [] } }
  const blamed = new Set(outcome._tag === "Failed" ? outcome.error.ranks : [])
  let text = stored.verdict.encode(verdict)
  const whole = text
  for (const next of cuts) {
    if (Buffer.byteLength(text) <= bytes) break
    text = cut(whole, next, blamed)
  }
  return Option.getOrElse(stored.verdict.decode(text), () => verdict)
}

const withVerdictsOf = (job: Job, bytes: number): Job => ({
  ...job,
  last: job.last && { ...job.last, verdict: abridge(job.last.verdict, bytes) },
  phase: job.phase._tag === "Ended" ? { _tag: "Ended", verdict: abridge(job.phase.verdict, bytes) } : job.phase
})

/**
 * What to write, in turn, in place of a record that is too large for the store. If its members alone are too many, the
 * job ends, and all nodes learn why.
 */
export function* smallerRecords(job: Job, endpoint: string, refusal: string): Generator<Job, void> {
  let smallest = job
  for (const bytes of fallbackBytes) {
    smallest = withVerdictsOf(smallest, bytes)
    yield smallest
  }
  const kilobytes = Math.ceil(Buffer.byteLength(stored.job.encode(smallest)) / 1024)
  const reason = `it refuses the job's record, which takes ${kilobytes} KB for ${job.members.length} nodes: ${refusal}`
  const bare: Job = { ...smallest, members: [], spent: [], last: undefined }
  yield job.phase._tag === "Ended" ? bare : end(bare, fatal(new StoreLostError({ ranks: [], endpoint, reason })))
}
