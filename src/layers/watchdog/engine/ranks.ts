import type * as Types from "effect/Types"
import { type Attempt, hostOf, type SharedStack } from "../../../services/Attempt.js"
import type { WorkerMessage } from "../../../services/Protocol.js"
import type { Inspected, WorkerEvent } from "../../../services/WorkerGroup.js"
import type { RankState } from "./rule.js"

export type MutableRank = Types.Mutable<RankState> & { readonly openSections: Set<number> }

export const initialRanks = (attempt: Attempt): ReadonlyArray<MutableRank> =>
  Array.from({ length: attempt.worldSize }, (_, rank) => ({
    rank,
    host: hostOf(attempt, rank),
    started: undefined,
    client: undefined,
    ready: false,
    heardAt: 0,
    openSections: new Set(),
    sections: 0,
    leftSectionAt: 0,
    handling: undefined,
    deaths: [],
    hold: undefined,
    done: undefined,
    exit: undefined
  }))

const maxDeaths = 32

const hear = (state: MutableRank, message: WorkerMessage, now: number): void => {
  state.heardAt = now
  if (message._tag === "Hello") {
    state.client = message.client
    // A wrapper has started another program, so it carried on after the last one.
    state.handling = state.hold = undefined
  } else if (message._tag === "Handling") state.handling = message.exception
  else if (message._tag === "Held") state.hold = message.by
  else if (message._tag === "Died")
    state.deaths = [...state.deaths, { ...message, at: now - message.age }].slice(-maxDeaths)
  else if (message._tag === "Ready") state.ready = true
  else if (message._tag === "Done") state.done = { result: message.result }
  else if (message._tag === "EnterSection") state.openSections.add(message.id)
  else if (message._tag === "LeaveSection" && state.openSections.delete(message.id)) state.leftSectionAt = now
  state.sections = state.openSections.size
}

/** Brings a rank's state up to date with one of its events. */
export const track = (state: MutableRank, event: WorkerEvent, now: number): void => {
  if (event._tag === "Said") hear(state, event.message, now)
  else if (event._tag === "Started") state.started = event
  else if (event._tag === "Disconnected" || event._tag === "Exited") {
    if (event._tag === "Exited") state.exit = event
    state.client = state.hold = undefined
    if (state.sections > 0) state.leftSectionAt = now
    state.openSections.clear()
    state.sections = 0
  }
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
