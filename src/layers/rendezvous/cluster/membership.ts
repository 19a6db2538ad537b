import * as Duration from "effect/Duration"
import { NodeLostError, RendezvousRefusedError } from "../../../errors/cluster.js"
import { formatDuration } from "../../../errors/format.js"
import type { JobError } from "../../../errors/job.js"
import type { Attempt, Failed, NodeShare, Verdict } from "../../../services/Attempt.js"
import { protocolVersion } from "../../../services/Protocol.js"
import { isCharged } from "../../../services/Rendezvous.js"
import { isLoopback } from "../network/address.js"
import type { Decision, Job, Member, Node, Offer, Terms } from "./records.js"

/*
 * The membership protocol, as pure functions from a job's record to its next one. Any node may propose any of them:
 * the store's compare-and-set picks one, and no step depends on who took it.
 *
 *     Gathering --form--> Running --conclude--> Gathering | Ended
 */

/** A node that offers workers. */
export type Ready = Node & { readonly offer: Offer }

export const newJob = (instance: string, name: string, terms: Terms): Job => ({
  version: protocolVersion,
  instance,
  name,
  terms,
  clock: 0,
  round: 0,
  attempt: -1,
  members: [],
  spent: [],
  restarts: 0,
  phase: { _tag: "Gathering" }
})

const settings: ReadonlyArray<readonly [name: string, show: (terms: Terms) => string]> = [
  ["--nnodes", ({ maxNodes, minNodes }) => (minNodes === maxNodes ? `${minNodes}` : `${minNodes}:${maxNodes}`)],
  ["restart policy", (terms) => terms.restartPolicy],
  ["--node-timeout", (terms) => `${terms.nodeTimeout / 1000} s`],
  ["store_timeout", (terms) => `${terms.storeTimeout / 1000} s`]
]

/** Why a node may not join: the first of its settings that differs from the job's. */
export const disagreement = (job: Terms, ours: Terms): string | undefined => {
  const found = settings.find(([, show]) => show(job) !== show(ours))
  return found && `its ${found[0]} is ${found[1](ours)}, and the job's is ${found[1](job)}. Give every node the same`
}

/** The nodes whose offers no round has used, in their order of preference. */
export const available = (job: Job, nodes: Iterable<Node>): Array<Ready> => {
  const used = new Map([...job.spent, ...job.members].map(({ id, serial }) => [id, serial]))
  const isReady = (node: Node): node is Ready =>
    typeof node.offer === "object" && node.offer.serial > (used.get(node.id) ?? 0)
  const unranked = Number.MAX_SAFE_INTEGER
  return [...nodes]
    .filter(isReady)
    .sort((a, b) => (a.nodeRank ?? unranked) - (b.nodeRank ?? unranked) || a.arrived - b.arrived)
}

/** Chooses the next members and their order. Survivors keep their places, and others fill the gaps. */
export const arrange = (job: Job, ready: ReadonlyArray<Ready>): Array<Ready> => {
  const before = new Map(job.members.map(({ id }, place) => [id, place]))
  const chosen = [...ready.filter(({ id }) => before.has(id)), ...ready.filter(({ id }) => !before.has(id))].slice(
    0,
    job.terms.maxNodes
  )
  // Rank 0 must be on the first node, so those without workers come last.
  const idle = chosen.filter(({ offer }) => offer.size === 0)
  const working = chosen.filter(({ offer }) => offer.size > 0)
  if (working.every(({ offer }) => offer.firstRank !== undefined)) {
    return [...working.sort((a, b) => (a.offer.firstRank ?? 0) - (b.offer.firstRank ?? 0)), ...idle]
  }
  const places: Array<Ready | undefined> = working.map(() => undefined)
  const rest = working.filter((node) => {
    const wanted = before.get(node.id) ?? node.nodeRank ?? places.length
    const fits = wanted < places.length && places[wanted] === undefined
    if (fits) places[wanted] = node
    return !fits
  })
  return [...places.flatMap((node) => node ?? rest.shift() ?? []), ...idle]
}

export const sharesOf = (members: ReadonlyArray<Pick<Member, "host" | "size">>): Array<NodeShare> => {
  let next = 0
  return members.map(({ host, size }) => {
    next += size
    return { host, firstRank: next - size, size }
  })
}

/** A member's first rank and world size among the members with the same `--role`, counted as torchrun does. */
export const shareOfRole = (members: ReadonlyArray<Pick<Member, "role" | "size">>, place: number): Attempt["role"] => {
  const count = (some: typeof members) =>
    some.reduce((sum, { role, size }) => (role === members[place]?.role ? sum + size : sum), 0)
  return { firstRank: count(members.slice(0, place)), worldSize: count(members) }
}

export const ranksOf = ({ firstRank, size }: NodeShare): Array<number> =>
  Array.from({ length: size }, (_, i) => firstRank + i)

/** A node's name in messages: its host, and its agent's process where a host has several. */
export const nameOf = (
  node: Pick<Member, "id" | "host" | "pid">,
  among: ReadonlyArray<Pick<Member, "id" | "host">>
): string =>
  among.some(({ host, id }) => host === node.host && id !== node.id) ? `${node.host} (pid ${node.pid})` : node.host

const failure = (error: JobError, retry: Failed["retry"], casualties: ReadonlyArray<number> = []): Failed => ({
  _tag: "Failed",
  error,
  casualties,
  retry,
  stacks: [],
  notes: []
})

/** A verdict that ends the job. */
export const fatal = (error: JobError, notes: ReadonlyArray<string> = []): Verdict => ({
  outcome: { ...failure(error, "never"), notes },
  restartAfter: null
})

/** The outcome of a round that lost these members. The first is the one named. */
export const nodesLost = (job: Job, ids: ReadonlyArray<string>, reason: string): Failed => {
  const shares = sharesOf(job.members)
  const named = job.members.find(({ id }) => id === ids[0])
  const ranksOn = (wanted: (member: Member) => boolean) =>
    shares.filter((_, place) => job.members[place] && wanted(job.members[place])).flatMap(ranksOf)
  const node = named === undefined ? "unknown" : nameOf(named, job.members)
  const error = new NodeLostError({ ranks: ranksOn((member) => member === named), node, reason })
  const lost = new Set(ids)
  const others = job.members.filter((member) => member !== named && lost.has(member.id))
  const notes = others.length === 0 ? [] : [`Also lost: ${namesOf(others, job.members)}.`]
  return {
    ...failure(
      error,
      "policy",
      ranksOn((member) => member !== named)
    ),
    notes
  }
}

const mostNames = 32

const andMore = (names: ReadonlyArray<string>, count: number) =>
  `${names.slice(0, mostNames).join(", ")}${count > mostNames ? ` and ${count - mostNames} more` : ""}`

export const listNames = (names: ReadonlyArray<string>): string => andMore(names, names.length)

/** As `listNames`. It works out only the names that are shown, since each takes a look at all nodes. */
export const namesOf = (
  nodes: ReadonlyArray<Pick<Member, "id" | "host" | "pid">>,
  among: ReadonlyArray<Pick<Member, "id" | "host">>
): string =>
  andMore(
    nodes.slice(0, mostNames).map((node) => nameOf(node, among)),
    nodes.length
  )

export const isRunning = (job: Job, round: number): boolean => job.phase._tag === "Running" && job.round === round

/** Records a round's verdict, unless it has one. `now` is on the job's clock. */
export const conclude = (job: Job, decision: Omit<Decision, "chargedAt">, now: number): Job | undefined => {
  if (!isRunning(job, decision.round)) return undefined
  const { verdict } = decision
  const charged = isCharged(verdict.outcome)
  return {
    ...job,
    clock: now,
    restarts: job.restarts + (charged ? 1 : 0),
    last: charged ? { ...decision, chargedAt: now } : decision,
    phase: verdict.restartAfter === null ? { _tag: "Ended", verdict } : { _tag: "Gathering" }
  }
}

export const end = (job: Job, verdict: Verdict): Job => ({ ...job, phase: { _tag: "Ended", verdict } })

/**
 * The address at which other nodes can reach a node. One that reached the store over loopback is on the store's
 * machine, so it gets the address that the others used for the store.
 */
export const reachable = (address: string, storeAddress: string | undefined): string =>
  isLoopback(address) && storeAddress !== undefined && !isLoopback(storeAddress) ? storeAddress : address

/** The record of the next attempt, with the chosen nodes as its members. */
const form = (job: Job, chosen: readonly [Ready, ...Array<Ready>], nodes: ReadonlyArray<Node>, now: number): Job => {
  const storeAddress = chosen.find((node) => !isLoopback(node.storeAddress))?.storeAddress
  const members = chosen.map(({ address, host, hostsStore, id, offer, pid, role }) => ({
    id,
    host,
    pid,
    address: reachable(address, storeAddress),
    ...(role !== undefined && { role }),
    ...(hostsStore && { hostsStore }),
    serial: offer.serial,
    size: offer.size
  }))
  const currentOffers = new Map(nodes.map(({ id, offer }) => [id, typeof offer === "object" ? offer.serial : 0]))
  const spent = [...job.spent, ...job.members].flatMap(({ id, serial }) =>
    currentOffers.get(id) === serial ? [{ id, serial }] : []
  )
  const { masterPort, torchStorePort } = chosen[0].offer
  return {
    ...job,
    clock: now,
    round: job.round + 1,
    attempt: Math.max(job.attempt + 1, ...chosen.map(({ offer }) => offer.firstAttempt)),
    members,
    spent,
    phase: { _tag: "Running", listener: chosen[0].listener, masterPort, torchStorePort }
  }
}

/** Describes the first node whose first rank or world size would differ from what its rank table says. */
export const misplaced = (chosen: ReadonlyArray<Ready>): string | undefined => {
  let next = 0
  for (const node of chosen) {
    const { firstRank = next, size } = node.offer
    if (size > 0 && firstRank !== next) {
      const fault = firstRank > next ? `no node has rank ${next}` : "another node has that rank too"
      return `the rank table starts ${nameOf(node, chosen)} at rank ${firstRank}, but ${fault}`
    }
    next += size
  }
  const odd = chosen.find(({ offer }) => (offer.worldSize ?? next) !== next)
  return (
    odd &&
    `the rank table of ${nameOf(odd, chosen)} has ${odd.offer.worldSize} ranks, but the nodes have ${next}: a server is missing, or their tables or fault files differ`
  )
}

export interface Timers {
  /** On the job's clock. */
  readonly now: number
  /** For how long neither the record nor any registration has changed. */
  readonly unchangedFor: number
  /** How long the first attempt waits for more than the minimum number of nodes. */
  readonly lastCall: number
}

/** The coordinator's next step: the record to write, or how many milliseconds to wait unless something changes. */
export const advance = (
  job: Job,
  nodes: ReadonlyArray<Node>,
  { unchangedFor, lastCall, now }: Timers
): Job | number => {
  const { maxNodes, minNodes, nodeTimeout, storeTimeout } = job.terms
  const present = new Map(nodes.map((node) => [node.id, node]))
  if (job.phase._tag === "Ended") return Number.POSITIVE_INFINITY

  if (job.phase._tag === "Running") {
    if (job.members.some(({ id }) => present.has(id))) return Number.POSITIVE_INFINITY
    // The members may still be training, cut off from the store, until their store timeout.
    if (unchangedFor < storeTimeout) return storeTimeout - unchangedFor
    const ids = job.members.map(({ id }) => id)
    const reason = `no node of the attempt has reached the store for ${formatDuration(nodeTimeout + storeTimeout)}`
    const outcome: Failed = { ...nodesLost(job, ids, reason), retry: "free" }
    const verdict = { outcome, restartAfter: Duration.zero }
    return conclude(job, { round: job.round, verdict, dead: ids, leaving: [] }, now) ?? Number.POSITIVE_INFINITY
  }

  const ready = available(job, nodes)
  const accounted = new Set([...ready.map(({ id }) => id), ...(job.last?.dead ?? [])])
  const away = job.members.filter(({ id }) => !accounted.has(id) && present.get(id)?.offer !== "withdrawn")
  if (ready.length < minNodes || away.some(({ id }) => present.has(id))) return Number.POSITIVE_INFINITY

  // A member whose lease has ended keeps its workers while it hears its leader, so it gets time to stop them. That
  // cannot happen if the store timeout is no longer than the node timeout.
  const leaving = new Set(job.last?.leaving)
  const unexplained = away.some(({ id }) => !leaving.has(id))
  const delay = Math.max(
    unexplained ? Math.min(nodeTimeout, storeTimeout - nodeTimeout) : 0,
    job.round === 0 && ready.length < maxNodes ? lastCall : 0
  )
  if (unchangedFor < delay) return delay - unchangedFor

  const [first, ...others] = arrange(job, ready)
  if (first === undefined) return Number.POSITIVE_INFINITY
  const fault = first.offer.size === 0 ? "no node has a worker" : misplaced([first, ...others])
  if (fault === undefined) return form(job, [first, ...others], nodes, now)
  return ready.length < maxNodes
    ? Number.POSITIVE_INFINITY
    : end(job, fatal(new RendezvousRefusedError({ ranks: [], reason: fault })))
}
