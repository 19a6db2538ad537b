import * as Duration from "effect/Duration"
import { formatRanges } from "../../../errors/format.js"
import { WorkerGroupStartupTimeoutError } from "../../../errors/worker.js"
import { arrange, available, listNames, misplaced, nameOf } from "./membership.js"
import type { Job, Node } from "./records.js"

export interface Expectations {
  readonly jobId: string
  readonly startupTimeout: number
  /** The hosts that a scheduler has named. */
  readonly expectedHosts: ReadonlyArray<string>
}

const shortName = (host: string) => host.split(".")[0]

/** Describes the missing nodes as well as they are known: by name, else by node rank, else by their number. */
const describeMissing = (
  job: Job,
  nodes: ReadonlyArray<Node>,
  expectedHosts: ReadonlyArray<string>
): string | undefined => {
  const ids = new Set(nodes.map(({ id }) => id))
  const hosts = new Set(nodes.map(({ host }) => shortName(host)))
  const former = job.members.filter(({ id }) => !ids.has(id)).map((member) => nameOf(member, job.members))
  const named = former.length > 0 ? former : expectedHosts.filter((host) => !hosts.has(shortName(host)))
  const lacking = job.terms.minNodes - nodes.length
  if (named.length > 0 && (former.length > 0 || named.length < expectedHosts.length)) return listNames(named)
  if (lacking <= 0) return undefined
  if (nodes.some(({ nodeRank }) => nodeRank === undefined)) return `${lacking} more, whose names are not known`
  const taken = new Set(nodes.map(({ nodeRank }) => nodeRank))
  const ranks = Array.from({ length: job.terms.maxNodes }, (_, rank) => rank).filter((rank) => !taken.has(rank))
  return `node ${ranks.length === 1 ? "rank" : "ranks"} ${formatRanges(ranks)}`
}

/** The error for a job that never had enough nodes. It says which nodes came, which did not, and the likely causes. */
export const startupTimeout = (
  job: Job,
  registered: ReadonlyArray<Node>,
  expected: Expectations
): WorkerGroupStartupTimeoutError => {
  const nodes = registered.filter(({ offer }) => offer !== "withdrawn")
  const ready = available(job, nodes)
  const readyIds = new Set(ready.map(({ id }) => id))
  const names = (some: ReadonlyArray<Node>) =>
    listNames(
      some.map((node) =>
        node.nodeRank === undefined ? nameOf(node, nodes) : `${node.host} (node rank ${node.nodeRank})`
      )
    )
  const unready = nodes.filter(({ id }) => !readyIds.has(id))
  const absent = describeMissing(job, nodes, expected.expectedHosts)
  const sentences = [
    `${ready.length} of the ${job.terms.minNodes} nodes that it needs came${ready.length === 0 ? "" : `: ${names(ready)}`}`,
    unready.length === 0 ? undefined : `Connected but not ready: ${names(unready)}`,
    absent && `Missing: ${absent}`
  ]
  const causes = [
    ready.length >= job.terms.minNodes ? misplaced(arrange(job, ready)) : undefined,
    unready.length === 0 ? undefined : "a node is still stopping its workers, or waiting for its rank table",
    absent &&
      (job.round === 0 ? "a node was not started, or is still queued" : "no node took the place of one that left"),
    absent && `a node has another --rdzv-endpoint, or an --rdzv-id other than ${expected.jobId}`,
    absent && "a node was refused, or cannot reach the store: see its own output"
  ]
  return new WorkerGroupStartupTimeoutError({
    ranks: [],
    phase: "startup",
    numWorkers: ready.reduce((sum, { offer }) => sum + offer.size, 0),
    missing: sentences.filter((sentence) => sentence !== undefined).join(". "),
    likelyCauses: causes.filter((cause) => cause !== undefined),
    timeout: Duration.millis(expected.startupTimeout)
  })
}
