import * as Duration from "effect/Duration"
import {
  BroadcastCollectiveTimeoutError,
  CollectiveMismatchError,
  CollectiveTimeoutError,
  describeLateness
} from "../../../../errors/collective.js"
import { formatDuration, formatRanks, ranksThat } from "../../../../errors/format.js"
import { placeIn } from "../../../../errors/frames.js"
import type { JobError } from "../../../../errors/job.js"
import { WorkerExitedError, WorkerGroupStartupTimeoutError } from "../../../../errors/worker.js"
import type { Inspected } from "../../../../services/WorkerGroup.js"
import type { RankState } from "../../engine/ranks.js"
import { leftEarly } from "../blame/evidence.js"
import { type Blockage, type Facts, isInit, type Wait } from "./blockages.js"
import { type Desertion, enteredAt, type Mismatch, type Stall } from "./diagnose.js"

/** All that is known when a diagnosis is put into words. */
export interface Scene {
  readonly facts: Facts
  readonly now: number
  readonly seen: ReadonlyArray<Inspected>
  readonly ranks: ReadonlyArray<RankState>
}

/** A sentence names this many places or operations; the stacks have the rest. */
const most = 3

const listed = (parts: ReadonlyArray<string>) =>
  parts.length > most ? [...parts.slice(0, most), `and ${parts.length - most} more`] : parts

const waitersOf = ({ calls }: Blockage) => [...calls.keys()]

const transferOf = ({ operation }: Wait) => (operation === "wait" ? "wait()" : operation)

/** `all_reduce #412`, with the group's ranks unless they are all. */
const operationOf = ({ wait }: Blockage): string => {
  if (wait._tag === "Transfer") return `the other end of a ${transferOf(wait)}`
  const group = wait.ranks === undefined ? "" : ` in the group of ${formatRanks(wait.ranks)}`
  return `${wait.operation}${wait._tag === "Collective" ? ` #${wait.number}` : ""}${group}`
}

const callOf = (blockage: Blockage) =>
  blockage.wait._tag === "Transfer" ? transferOf(blockage.wait) : operationOf(blockage)

const describeWait = (blockage: Blockage) => {
  const { missing, needsAny } = blockage
  const whom = missing.length === 0 || needsAny ? "" : ` for ${formatRanks(missing)}`
  return `${ranksThat(waitersOf(blockage), "waits", "wait")}${whom} in ${callOf(blockage)}`
}

const conditions: Partial<Record<Inspected["state"], string>> = {
  stopped: "stopped by a signal",
  uninterruptible: "stuck in the kernel, as on a disk or a driver"
}

/** What follows "it is". */
const whereabouts = (rank: number, { facts, ranks }: Scene, seen: Inspected | undefined): string => {
  if (facts[rank]?.status === "finished") return "gone, having exited with code 0"
  const { phase, threads = [] } = ranks[rank]?.position ?? {}
  const handling = ranks[rank]?.handling.seen
  const place = seen?.stack && placeIn(seen.stack)
  const likely = phase === undefined ? "C code holds the GIL" : "Python shuts down"
  const silence = facts[rank]?.status === "silent" ? `not answering, as when ${likely}` : undefined
  return [
    (seen && conditions[seen.state]) ?? silence,
    place && `in ${place}`,
    phase === "closed" && "after destroy_process_group",
    handling && `handling ${handling.summary.slice(0, 200)}`,
    threads[0] && `while its thread ${threads[0].name} made the call`
  ]
    .filter(Boolean)
    .join(", ")
}

/** Where the blamed ranks are, equal places once. `subject` is the ranks that the sentence is already about. */
const describePlaces = (ranks: ReadonlyArray<number>, subject: ReadonlyArray<number>, scene: Scene) => {
  const seen = new Map(scene.seen.map((one) => [one.rank, one]))
  const places = new Map<string, Array<number>>()
  for (const rank of ranks) {
    const place = whereabouts(rank, scene, seen.get(rank))
    if (place !== "") places.set(place, [...(places.get(place) ?? []), rank])
  }
  const pronoun = subject.length === 1 ? "it is" : "they are"
  return listed(
    [...places].map(
      ([place, there]) => `${there.join() === subject.join() ? pronoun : ranksThat(there, "is", "are")} ${place}`
    )
  )
}

const latenessOf = (stall: Stall, scene: Scene) => {
  const { blockage, cycle, others, ranks } = stall
  const deadlock = cycle.length > 0 ? [`this is a deadlock: ${listed(cycle.map(describeWait)).join(", and ")}`] : []
  const hints = [
    ...deadlock,
    ...describePlaces(ranks, blockage.missing, scene),
    ...listed(others.map(describeWait)),
    ...cycle.flatMap(({ wait }) => wait.served?.hint ?? [])
  ]
  return {
    ranks,
    missingRanks: blockage.missing,
    waitingRanks: waitersOf(blockage),
    operation: blockage.missing.length === 0 ? callOf(blockage) : operationOf(blockage),
    elapsed: Duration.millis(Math.max(0, Math.round(scene.now - enteredAt(scene.facts, blockage)))),
    hint: hints.length === 0 ? undefined : hints.join("; ")
  }
}

export const describeStall = (stall: Stall, scene: Scene): string => {
  if (stall.mismatch === undefined) return describeLateness(latenessOf(stall, scene))
  const waited = formatDuration(Math.max(0, scene.now - stall.since))
  return `nothing has moved for ${waited}, and it seems that ${mismatchError(stall.mismatch).message}`
}

/** `setting` names the limit that ran out, where it is not Regroup's. */
export const stallError = (stall: Stall, scene: Scene, timeout: Duration.Duration, setting?: string): JobError => {
  if (stall.mismatch !== undefined) return mismatchError(stall.mismatch)
  const lateness = latenessOf(stall, scene)
  const { wait } = stall.blockage
  if (!isInit(wait)) {
    const Timeout = /\bbroadcast\b/.test(wait.operation) ? BroadcastCollectiveTimeoutError : CollectiveTimeoutError
    return new Timeout({ ...lateness, timeout, setting })
  }
  const likelyCauses =
    stall.ranks.length === 0
      ? ["the ranks cannot reach MASTER_ADDR or one another", "they name different stores"]
      : ["work before init_process_group is slow or stuck", "only some ranks call it"]
  return new WorkerGroupStartupTimeoutError({
    ranks: stall.ranks,
    phase: "init",
    numWorkers: scene.facts.length,
    missing: describeLateness(lateness),
    likelyCauses,
    timeout,
    setting
  })
}

export const mismatchError = ({ operations, ranks, round }: Mismatch): JobError =>
  new CollectiveMismatchError({ ranks, round, operations })

/** What a reader needs beside a mismatch: its group, and where the odd ranks are. */
export const mismatchNotes = ({ blockage: { wait }, ranks }: Mismatch, scene: Scene): ReadonlyArray<string> => {
  const group = wait._tag === "Collective" && wait.ranks ? [`the group is that of ${formatRanks(wait.ranks)}`] : []
  const text = [...describePlaces(ranks, [], scene), ...group].join("; ")
  return text === "" ? [] : [`${text.charAt(0).toUpperCase()}${text.slice(1)}.`]
}

export const desertionError = (desertion: Desertion, scene: Scene): JobError => {
  const { blockage, ranks } = desertion
  const waited = formatDuration(Math.max(0, scene.now - enteredAt(scene.facts, blockage)))
  const hint = `${formatRanks(waitersOf(blockage))} waited ${waited} in ${callOf(blockage)}`
  const first = scene.ranks[ranks[0] ?? 0] ?? { rank: 0, host: "", exit: undefined }
  return new WorkerExitedError({ ...leftEarly(first, hint), ranks })
}
