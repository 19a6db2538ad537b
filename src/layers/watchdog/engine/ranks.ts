import type * as Types from "effect/Types"
import { type Exception, peerLossIn } from "../../../errors/signatures.js"
import { type Attempt, hostOf, type SharedStack } from "../../../services/Attempt.js"
import type { WorkerMessage } from "../../../services/Protocol.js"
import type { Died, Hold } from "../../../services/protocol/causes.js"
import type { Position } from "../../../services/protocol/probe.js"
import type { Exited, Inspected, WorkerEvent } from "../../../services/WorkerGroup.js"

/** A thread or child of a rank that died, and when. */
export type Death = Died & { readonly at: number }

/** What a rank has said, in `Handling` and in `Position`, of the exception in whose handler it is. */
interface Handling {
  /** It may be the cause of a failure. A rank that trains on inside the handler withdraws it. */
  readonly suspect?: Exception | undefined
  /** What it was handling at its last position, however harmless. */
  readonly seen?: Exception | undefined
  /** The error with which a missing peer threw it out of an operation. It is kept until the rank enters another. */
  readonly peerLoss?: { readonly words: string; readonly counters: string } | undefined
}

/** The rank's last `Position`, and what follows from it and the earlier ones. */
interface LastPosition extends Omit<Position, "handling"> {
  /** Counts the rank's positions, from 1. */
  readonly number: number
  /** The operations that the rank has entered, in all its open groups. */
  readonly operations: number
  /** When it last entered or left an operation. */
  readonly movedAt: number
  /** A later process of the rank has connected since, and has sent no position yet. */
  readonly outdated: boolean
}

/** What the watchdog knows of a rank. It is up to date before any rule hears of an event. */
export interface RankState {
  readonly rank: number
  readonly host: string
  readonly started: Extract<WorkerEvent, { _tag: "Started" }> | undefined
  readonly startedAt: number
  /** With one-for-one recovery: a peer was lost while the rank ran, so a collective of its own may be aborted. */
  readonly outlivedPeer: boolean
  /** It has reported a failure, or ended with one. */
  readonly failed: boolean
  /** The client's name, while the rank has a connection. */
  readonly client: string | undefined
  readonly ready: boolean
  /** When the rank last said anything. */
  readonly heardAt: number
  /** When it last reported, saved, or entered or left a collective or a section. Waiting for others is no move. */
  readonly movedAt: number
  /** The highest step that it has reported. */
  readonly step: number | undefined
  /** It serves requests, and has none in hand. */
  readonly idle: boolean
  /** How many declared sections the rank is in, and when it last left one. */
  readonly sections: number
  readonly leftSectionAt: number
  /** It no longer changes once the attempt has its outcome, so that the verdict describes that moment. */
  readonly position: LastPosition | undefined
  readonly handling: Handling
  /** The most recent ones, from the oldest to the newest. */
  readonly deaths: ReadonlyArray<Death>
  /** What the rank waits for, where that is no other rank. */
  readonly hold: Hold | undefined
  /** Set once the worker's function has returned. */
  readonly done: boolean
  readonly result: unknown
  /** Set once the rank has ended. The attempt has succeeded when every rank has ended with code 0. */
  readonly exit: Exited | undefined
}

export type MutableRank = Types.Mutable<RankState> & { readonly openSections: Set<number> }

export const initialRanks = (attempt: Pick<Attempt, "nodes" | "worldSize">): ReadonlyArray<MutableRank> =>
  Array.from({ length: attempt.worldSize }, (_, rank) => ({
    rank,
    host: hostOf(attempt, rank),
    started: undefined,
    startedAt: 0,
    outlivedPeer: false,
    failed: false,
    client: undefined,
    ready: false,
    heardAt: 0,
    movedAt: 0,
    step: undefined,
    idle: false,
    openSections: new Set(),
    sections: 0,
    leftSectionAt: 0,
    position: undefined,
    handling: {},
    deaths: [],
    hold: undefined,
    done: false,
    result: undefined,
    exit: undefined
  }))

/** The highest step that any of these ranks has reported. */
export const furthestStep = (ranks: ReadonlyArray<RankState>): number | undefined =>
  ranks.reduce<number | undefined>(
    (most, { step }) => (step === undefined ? most : Math.max(most ?? step, step)),
    undefined
  )

const maxDeaths = 32

const moves: ReadonlySet<WorkerMessage["_tag"]> = new Set(["Ready", "Report", "Join", "EndSave", "LeaveSection"])

const hear = (state: MutableRank, message: WorkerMessage, now: number): void => {
  // Its node says this, and the rank itself may be frozen.
  if (message._tag === "Load") return void Object.assign(state, { idle: message.requests === 0 })
  state.heardAt = now
  if (moves.has(message._tag)) state.movedAt = now
  if (message._tag === "Report" && message.step !== undefined)
    state.step = Math.max(state.step ?? message.step, message.step)
  if (message._tag === "Hello") {
    state.client = message.client
    // A wrapper has started another program, so it carried on after the last one.
    state.handling = { seen: state.handling.seen }
    state.hold = undefined
    state.position &&= { ...state.position, outdated: true }
  } else if (message._tag === "Handling") state.handling = { ...state.handling, suspect: message.exception }
  else if (message._tag === "Held") state.hold = message.by
  else if (message._tag === "Died")
    state.deaths = [...state.deaths, { ...message, at: now - message.age }].slice(-maxDeaths)
  else if (message._tag === "Ready") state.ready = true
  else if (message._tag === "Fail") state.failed = true
  else if (message._tag === "Raised") state.failed ||= message.pid === state.started?.pid
  else if (message._tag === "Result") state.result = message.result
  else if (message._tag === "Done")
    Object.assign(state, { done: true }, message.result !== undefined && { result: message.result })
  else if (message._tag === "EnterSection") state.openSections.add(message.id)
  else if (message._tag === "LeaveSection" && state.openSections.delete(message.id)) state.leftSectionAt = now
  state.sections = state.openSections.size
}

/** Brings a rank's state up to date with one of its events, other than a `Position`. */
export const track = (state: MutableRank, event: WorkerEvent, now: number): void => {
  if (event._tag === "Said") hear(state, event.message, now)
  else if (event._tag === "Started") Object.assign(state, { started: event, startedAt: now })
  else if (event._tag === "Disconnected" || event._tag === "Exited") {
    if (event._tag === "Exited") Object.assign(state, { exit: event, failed: state.failed || event.code !== 0 })
    state.client = state.hold = undefined
    if (state.sections > 0) state.leftSectionAt = now
    state.openSections.clear()
    state.sections = 0
  }
}

export const trackPosition = (state: MutableRank, { handling: seen, ...position }: Position, now: number): void => {
  const operations = position.groups.reduce((sum, { count }) => sum + count, 0)
  const movedAt = Math.max(state.position?.movedAt ?? 0, now - position.still)
  state.movedAt = Math.max(state.movedAt, movedAt)
  state.position = { ...position, number: (state.position?.number ?? 0) + 1, operations, movedAt, outdated: false }

  const { peerLoss: earlier, suspect } = state.handling
  const counters = position.groups.map(({ count, group }) => `${group}:${count}`).join()
  const words = peerLossIn(seen)
  // A rank that has closed its groups has no counters, and has entered no other operation.
  const kept = counters === "" || counters === earlier?.counters ? earlier : undefined
  state.handling = { suspect, seen, peerLoss: words === undefined ? kept : { words, counters } }
}

export const rankNumbers = (states: ReadonlyArray<RankState>): ReadonlyArray<number> => states.map(({ rank }) => rank)

export const living = (states: ReadonlyArray<RankState>): ReadonlyArray<RankState> =>
  states.filter(({ exit, started }) => started !== undefined && exit === undefined)

/** Equal stacks are shown once, and the rarest first: it is the likeliest cause. */
export const shareStacks = (inspections: ReadonlyArray<Inspected>): ReadonlyArray<SharedStack> => {
  const sharers = new Map<string, Array<number>>()
  for (const { rank, stack } of [...inspections].sort((a, b) => a.rank - b.rank)) {
    if (stack) sharers.get(stack)?.push(rank) ?? sharers.set(stack, [rank])
  }
  return [...sharers].map(([stack, ranks]) => ({ ranks, stack })).sort((a, b) => a.ranks.length - b.ranks.length)
}
