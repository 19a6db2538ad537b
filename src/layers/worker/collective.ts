import * as Effect from "effect/Effect"
import { CollectiveAbortedError, CollectiveUsageError } from "../../errors/collective.js"
import type { JobError } from "../../errors/job.js"
import type { Collective, Subgroup } from "../../services/Collective.js"
import { worldGroup } from "../../services/protocol/collective.js"
import type { Release, WorkerLink } from "../../services/WorkerLink.js"
import { makeGroup } from "./group.js"
import { makeOpenRounds, type OpenRounds } from "./openRounds.js"

export interface CollectiveClient {
  readonly service: Collective["Type"]
  /** Why this rank aborted its own groups, if it did. */
  readonly abortedBy: () => JobError | undefined
  readonly release: (release: Release) => void
}

/** The worker's end of `Collective`. The supervisor matches the rounds and keeps their deadlines. */
export const makeCollective = (link: WorkerLink["Type"]): Effect.Effect<CollectiveClient> =>
  Effect.gen(function* () {
    const { attempt, rank } = link
    const groups = new Map<string, OpenRounds>()
    let abortedBy: JobError | undefined
    let aborted: (() => CollectiveAbortedError) | undefined

    const open = (name: string) => {
      const rounds = makeOpenRounds(link.send, name)
      if (aborted !== undefined) rounds.close(aborted)
      groups.set(name, rounds)
      return rounds
    }
    const world = open(worldGroup)
    const inWorld = (member: number) => Number.isInteger(member) && member >= 0 && member < link.worldSize

    const release = (message: Release) => groups.get(message.group)?.release(message)
    const closeAll = (reason: string) =>
      Effect.sync(() => {
        const error = () => new CollectiveAbortedError({ ranks: [], reason })
        aborted ??= error
        for (const rounds of groups.values()) rounds.close(error)
      })

    yield* link.on("Release", (message) => Effect.sync(() => release(message)))
    yield* link.on("ReleaseChunk", (message) => Effect.sync(() => groups.get(message.group)?.release(message)))
    yield* link.on("Refuse", ({ error, group, round }) => Effect.sync(() => groups.get(group)?.refuse(round, error)))
    yield* link.on("Teardown", ({ reason }) => closeAll(reason))

    const subgroup = (name: string, members: Iterable<number>) =>
      Effect.gen(function* () {
        const ranks = [...new Set(members)].sort((a, b) => a - b)
        const misuse = (reason: string) =>
          new CollectiveUsageError({ ranks: [rank], operation: `subgroup("${name}")`, reason })
        const stranger = ranks.find((member) => !inWorld(member))
        if (stranger !== undefined) return yield* misuse(`there is no rank ${stranger} in a world of ${link.worldSize}`)
        if (!ranks.includes(rank)) return yield* misuse("it is not one of the members")
        if (groups.has(name)) return yield* misuse("a group of that name is open")
        const rounds = open(name)
        yield* link.send({ _tag: "OpenGroup", group: name, ranks })
        const destroy = Effect.suspend(() => {
          if (groups.get(name) !== rounds) return Effect.void
          groups.delete(name)
          rounds.close(() => new CollectiveAbortedError({ ranks: [rank], reason: `the group "${name}" was destroyed` }))
          return link.send({ _tag: "CloseGroup", group: name })
        })
        const group = makeGroup(link, rounds, {
          name,
          lowest: ranks[0] ?? rank,
          size: () => ranks.length,
          has: (member) => ranks.includes(member),
          // A rank with several subgroups may well call each from an item of its own, in an order of its own.
          branchesAlike: () => groups.size <= 2
        })
        return Object.assign(group, { name, ranks, destroy }) satisfies Subgroup
      })

    const abort = (cause: JobError) =>
      Effect.suspend(() => {
        abortedBy ??= cause
        return closeAll(cause.message)
      })
    const needsReinit = Effect.sync(() => world.closedBy() !== undefined)
    const everyone = makeGroup(link, world, {
      name: worldGroup,
      lowest: 0,
      size: () => link.worldSize,
      has: inWorld,
      branchesAlike: () => true
    })
    const service: Collective["Type"] = {
      ...{ ...everyone, rank, attempt, subgroup, abort, needsReinit },
      get barrier() {
        return everyone.barrier
      },
      get worldSize() {
        return link.worldSize
      }
    }
    return { service, abortedBy: () => abortedBy, release }
  })
