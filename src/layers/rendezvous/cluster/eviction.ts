import { adviseExcluding } from "../../../errors/format.js"
import { categoryOf, traitsOf } from "../../../errors/traits.js"
import { withNote } from "../../../services/Attempt.js"
import { isCharged } from "../../../services/Rendezvous.js"
import { canGoOn, type Departures } from "./departures.js"
import { nameOf, sharesOf } from "./membership.js"
import type { Job } from "./records.js"
import type { Proposal } from "./role.js"

/** A node is taken to be at fault when this many failures in a row were on it alone. */
const mostFailures = 3

/** The member that has all these ranks. */
const holderOf = (job: Job, ranks: ReadonlyArray<number>) => {
  const place = sharesOf(job.members).findIndex(
    ({ firstRank, size }) => ranks.length > 0 && ranks.every((rank) => rank >= firstRank && rank < firstRank + size)
  )
  return job.members[place]
}

/** Takes its place from a node with a hardware fault, or one that failures follow, if the job can do without it. */
export const evictCulprit = (job: Job, proposal: Proposal, departures: Departures): Proposal => {
  const { leaving, outcome } = proposal
  if (!isCharged(outcome) || traitsOf(outcome.error).node === "lost") return proposal
  const category = categoryOf(outcome.error)
  const member = holderOf(job, outcome.error.ranks)
  // Whichever rank reports a diverged loss first is blamed for it.
  if (member === undefined || category === "numerical") return proposal
  const { id } = member
  const suspect = { id, failures: (job.last?.suspect?.id === id ? job.last.suspect.failures : 0) + 1 }
  const ranks = outcome.error.ranks.join().slice(0, 100)
  const isFollowed = suspect.failures >= mostFailures && job.members.length > 1 && job.last?.moved !== ranks
  if (category !== "hardware" && !isFollowed) return { ...proposal, suspect }

  const name = nameOf(member, job.members)
  const why =
    category === "hardware"
      ? `${name} has a hardware fault`
      : `The last ${suspect.failures} failures were all on ${name}`
  if (!canGoOn(job, { ...departures, unfit: new Set([...departures.unfit, id]) })) {
    const stays = withNote(outcome, `${why}, but it stays: there is no spare, and --nnodes allows no fewer nodes.`)
    return { ...proposal, suspect, outcome: stays }
  }
  const how = departures.spares > 0 ? "a spare takes its place" : "the job goes on without it"
  const note = `${why}, so ${how}.${category === "hardware" ? "" : ` ${adviseExcluding(member.host)}`}`
  return {
    outcome: withNote({ ...outcome, retry: "free" }, note),
    leaving: [...leaving, id],
    evicted: id,
    ...(category !== "hardware" && { moved: ranks })
  }
}
