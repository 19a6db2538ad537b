import type { Position, Wait as Reported } from "../../../../services/protocol/probe.js"
import type { Served } from "../../engine/rule.js"

/** A wait in one of Regroup's own operations is a `Meeting` that the supervisor knows of by itself. */
export type Wait = Reported & { readonly served?: Served }

/** What is known of one rank. Times are on the supervisor's clock. */
export interface RankFacts {
  /** `silent` is alive but does not answer, so that its counters may be stale. `finished` has exited with 0. */
  readonly status: "live" | "silent" | "finished"
  /** When the rank last got on with its work. For one that waits, it is when the wait began. */
  readonly since: number
  readonly waits: ReadonlyArray<Wait>
  readonly groups: Position["groups"]
  readonly entered: Position["groups"]
  /** Whether `groups` will never change again. */
  readonly final: boolean
  readonly transfers?: Position["transfers"]
}

/** Every rank's facts, by rank. */
export type Facts = ReadonlyArray<RankFacts>

type Collective = Extract<Wait, { _tag: "Collective" }>

/** One operation in which ranks are blocked. */
export interface Blockage {
  /** The wait of the first rank in it. */
  readonly wait: Wait
  /** Each waiting rank's own call. */
  readonly calls: ReadonlyMap<number, Wait>
  /** The ranks that it waits for. */
  readonly missing: ReadonlyArray<number>
  /** Whether any one of them could end it, rather than all. */
  readonly needsAny: boolean
}

export const isInit = (wait: Wait): boolean => wait.operation === "init_process_group"

const countIn = (counts: Position["groups"], group: string) => counts.find((one) => one.group === group)?.count

/** Whether the rank has certainly not entered the collective. Counters that include sends can only be too high. */
export const isBehind = ({ entered, groups }: RankFacts, { group, number, source }: Collective): boolean =>
  ((source === "recorder" ? countIn(entered, group) : undefined) ?? countIn(groups, group) ?? number) < number

const membersOf = (facts: Facts, { ranks }: { readonly ranks?: ReadonlyArray<number> | undefined }) =>
  (ranks ?? [...facts.keys()]).filter((rank) => rank < facts.length)

/** The first of these that is not empty. */
const firstOf = (...choices: ReadonlyArray<ReadonlyArray<number>>) => choices.find((ranks) => ranks.length > 0) ?? []

const missingFrom = (facts: Facts, wait: Wait, calls: ReadonlyMap<number, Wait>): ReadonlyArray<number> => {
  const among = (ranks: ReadonlyArray<number>, test: (rank: RankFacts) => boolean) =>
    ranks.filter((rank) => facts[rank] !== undefined && test(facts[rank]))
  const outside = membersOf(facts, wait._tag === "Transfer" ? { ranks: peersOf(wait) } : wait).filter(
    (rank) => !calls.has(rank)
  )
  if (wait._tag === "Transfer") return firstOf(wait.peer === undefined ? among(outside, isRunning) : [], outside)
  if (wait._tag === "Meeting") {
    // With some backends a rank is through init_process_group before the last has come.
    const isOutside = (rank: RankFacts) => !isInit(wait) || rank.groups.length === 0
    return firstOf(among(outside, isOutside), outside)
  }
  const hasEntered = (rank: RankFacts) => wait.source === "recorder" && countIn(rank.entered, wait.group) !== undefined
  // A member may have entered and left, as the root of a broadcast can. One that then stopped may hold up the rest.
  return firstOf(
    among(outside, (rank) => isBehind(rank, wait)),
    among(outside, (rank) => rank.status === "silent"),
    among(outside, (rank) => !hasEntered(rank))
  )
}

const isRunning = (rank: RankFacts) => rank.status !== "finished"

const peersOf = ({ peer, peers }: Extract<Wait, { _tag: "Transfer" }>) => (peer === undefined ? peers : [peer])

/** Whether a rank that may only be computing is waiting: so it is if a member is behind, or is surely in the group. */
const isPlausible = (facts: Facts, guess: Collective) =>
  membersOf(facts, guess).some((member) => {
    const other = facts[member]
    const isSure = (wait: Wait) =>
      wait._tag === "Collective" && wait.source !== "guess" && wait.group === guess.group && wait.number <= guess.number
    return other !== undefined && (isBehind(other, guess) || other.waits.some(isSure))
  })

/** Gathers the live ranks' waits into operations, and finds who is missing from each. */
export const findBlockages = (facts: Facts): ReadonlyArray<Blockage> => {
  const waits = facts.flatMap((own, rank) => (own.status === "live" ? own.waits.map((wait) => ({ rank, wait })) : []))
  const unnumbered = new Set(
    waits.flatMap(({ wait }) => (wait._tag === "Collective" && wait.source !== "recorder" ? [wait.group] : []))
  )
  const keyOf = (rank: number, wait: Wait): string => {
    if (wait._tag === "Meeting") return `meeting ${wait.operation} ${wait.ranks}`
    if (wait._tag === "Collective") {
      // A name is unique only on one rank: subgroups that were made side by side can share it.
      return `group ${unnumbered.has(wait.group) ? "" : wait.number} ${wait.ranks} ${wait.group}`
    }
    if (wait.peers !== undefined) return `batch ${[...new Set([rank, ...wait.peers])].sort()}`
    if (wait.peer === undefined) return `any ${wait.operation}`
    // The two ends of one transfer are in the same operation.
    return wait.operation === "send" ? `transfer ${rank} ${wait.peer}` : `transfer ${wait.peer} ${rank}`
  }
  const plausible = new Map<string, boolean>()
  const operations = new Map<string, { wait: Wait; readonly calls: Map<number, Wait> }>()
  const guessed = new Set<number>()
  for (const { rank, wait } of waits) {
    if (wait._tag === "Collective" && wait.source === "guess") {
      const guess = `${wait.number} ${wait.ranks} ${wait.group}`
      if (!plausible.has(guess)) plausible.set(guess, isPlausible(facts, wait))
      if (!plausible.get(guess)) continue
      guessed.add(rank)
    }
    // After its guesses, a rank that surely waits says so in a way that names nobody.
    if (wait._tag === "Transfer" && guessed.has(rank)) continue
    const key = keyOf(rank, wait)
    const operation = operations.get(key) ?? { wait, calls: new Map() }
    if (wait._tag === "Collective" && operation.wait._tag === "Collective" && unnumbered.has(wait.group)) {
      const named = operation.wait.source === "guess" ? wait : operation.wait
      const number = Math.min(wait.number, operation.wait.number)
      operation.wait = { ...named, number, source: named.source === "guess" ? "guess" : "stack" }
    }
    operations.set(key, operation)
    operation.calls.set(rank, wait)
  }
  return [...operations.values()].map(({ calls, wait }) => ({
    wait,
    calls,
    missing: missingFrom(facts, wait, calls),
    needsAny: wait._tag === "Transfer" && wait.peer === undefined
  }))
}
