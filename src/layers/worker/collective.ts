import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as Schema from "effect/Schema"
import { CollectiveAbortedError, type CollectiveError, CollectiveUsageError } from "../../errors/collective.js"
import type { JobError } from "../../errors/job.js"
import type { Collective, Group, NumericArray, Subgroup } from "../../services/Collective.js"
import { ElementType, type Operation, payloadLimit, ReduceOp, worldGroup } from "../../services/protocol/collective.js"
import { arrayTypes, fromPayload, toPayload } from "../../services/protocol/reduce.js"
import type { Release, WorkerLink } from "../../services/WorkerLink.js"
import { makeCallOrder, type Prepared } from "./callOrder.js"
import { fromText, toText } from "./payload.js"

type Payloads = ReadonlyArray<string>
type Answer = Exit.Exit<Payloads, CollectiveError>

/** This rank's side of one group. */
interface Rounds {
  readonly name: string
  readonly size: () => number
  readonly waiting: Map<number, (answer: Answer) => void>
  last: number
  /** Made only if a call has to fail with it: every rank closes its groups, and an error is dear. */
  closed: (() => CollectiveError) | undefined
}

const close = (rounds: Rounds, error: () => CollectiveError) =>
  Effect.sync(() => {
    rounds.closed ??= error
    for (const resume of rounds.waiting.values()) resume(Exit.fail(error()))
    rounds.waiting.clear()
  })

const isReduceOp = Schema.is(ReduceOp)

const makeGroup = (link: WorkerLink["Type"], rounds: Rounds, lowest: number, has: (rank: number) => boolean): Group => {
  const misuse = (operation: string, reason: string) =>
    new CollectiveUsageError({ ranks: [link.rank], operation, reason })

  const call = makeCallOrder((operation, reason) =>
    Effect.suspend(() => {
      if (rounds.closed !== undefined) return Effect.failSync(rounds.closed)
      const error = misuse(operation, `${reason}. It has lost its place in the group "${rounds.name}"`)
      return link
        .send({ _tag: "CloseGroup", group: rounds.name, error })
        .pipe(Effect.zipRight(close(rounds, () => error)), Effect.zipRight(Effect.fail(error)))
    })
  )

  const prepare = <A, R>(
    operation: Operation,
    payload: string | undefined,
    read: (payloads: Payloads) => Effect.Effect<A, CollectiveError, R>
  ): Effect.Effect<Prepared<A, R>, CollectiveError> => {
    const bytes = payload === undefined ? 0 : Buffer.byteLength(payload)
    // A call that is refused here takes no round's number, so the worker can try again with less.
    const limit = payloadLimit(operation, rounds.size())
    if (bytes > limit) {
      return Effect.fail(
        misuse(operation._tag, `the payload is ${bytes} bytes once encoded, and the limit is ${limit}`)
      )
    }
    const join: Prepared<A, R>["join"] = (position, joined) =>
      Effect.uninterruptible(
        Effect.suspend(() => {
          if (rounds.closed !== undefined) return Effect.failSync(rounds.closed)
          const round = ++rounds.last
          // A Deferred would do, but making one is among the dearest steps of a round.
          let known: Answer | undefined
          let wake: ((answer: Answer) => void) | undefined
          rounds.waiting.set(round, (answer) => {
            known = answer
            wake?.(answer)
          })
          const answer = Effect.async<Payloads, CollectiveError>((resume) => {
            if (known === undefined) wake = resume
            else resume(known)
          })
          joined(Effect.flatMap(answer, read))
          return link.send({ _tag: "Join", group: rounds.name, round, operation, payload, position })
        })
      )
    return Effect.succeed({ payload, join })
  }

  const encode = <A, I, R>(operation: string, schema: Schema.Schema<A, I, R>, value: unknown) =>
    Effect.suspend(() => Schema.encodeUnknown(schema)(value)).pipe(
      Effect.flatMap((encoded) => Effect.try({ try: () => toText(encoded), catch: (cause) => cause })),
      Effect.mapError((cause) => misuse(operation, `the value does not fit its Schema, or cannot be sent: ${cause}`))
    )

  const decode = <A, I, R>(operation: string, schema: Schema.Schema<A, I, R>, read: () => unknown) =>
    Effect.try({ try: read, catch: (cause) => cause }).pipe(
      Effect.flatMap(Schema.decodeUnknown(schema)),
      Effect.mapError((cause) => misuse(operation, `a received value does not fit this rank's Schema: ${cause}`))
    )

  const reduce = (values: NumericArray, op: ReduceOp) => {
    const type = ElementType.literals.find((type) => values instanceof arrayTypes[type])
    if (type === undefined) return Effect.fail(misuse("allReduce", "it takes a number or a typed array of numbers"))
    if (!isReduceOp(op)) return Effect.fail(misuse("allReduce", `the operations are ${ReduceOp.literals.join(", ")}`))
    const operation = { _tag: "allReduce", op, type, length: values.length } as const
    const read = ([text = ""]: Payloads) => Effect.succeed(fromPayload(type, text))
    return call(
      "allReduce",
      `${op} ${type} ${values.length}`,
      Effect.suspend(() => prepare(operation, toPayload(values), read))
    )
  }

  function allReduce(value: number, op?: ReduceOp): Effect.Effect<number, CollectiveError>
  function allReduce<T extends NumericArray>(values: T, op?: ReduceOp): Effect.Effect<T, CollectiveError>
  function allReduce(value: number | NumericArray, op: ReduceOp = "sum"): Effect.Effect<unknown, CollectiveError> {
    return typeof value === "number" ? Effect.map(reduce(Float64Array.of(value), op), ([x]) => x) : reduce(value, op)
  }

  const barrier = prepare({ _tag: "barrier" }, undefined, () => Effect.void)

  return {
    // Each use is a call of its own, so that the next barrier is not taken for a retry of an interrupted one.
    get barrier() {
      return call("barrier", "barrier", barrier)
    },
    broadcast: (schema, value, options) => {
      const root = options?.root ?? lowest
      const prepared = Effect.gen(function* () {
        if (!has(root)) return yield* misuse("broadcast", `the root, ${root}, is not in the group "${rounds.name}"`)
        const payload = root === link.rank ? yield* encode("broadcast", schema, value) : undefined
        const read = ([text = ""]: Payloads) => decode("broadcast", schema, () => fromText(text))
        return yield* prepare({ _tag: "broadcast", root }, payload, read)
      })
      return call("broadcast", `${root} ${value === undefined}`, prepared)
    },
    allGather: (schema, value) => {
      const read = (texts: Payloads) => decode("allGather", Schema.Array(schema), () => texts.map(fromText))
      const encoded = encode("allGather", schema, value)
      const prepared = Effect.flatMap(encoded, (payload) => prepare({ _tag: "allGather" }, payload, read))
      return call("allGather", "allGather", prepared)
    },
    allReduce
  }
}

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
    const groups = new Map<string, Rounds>()
    let abortedBy: JobError | undefined
    let aborted: Rounds["closed"]

    const open = (name: string, size: Rounds["size"]) => {
      const rounds: Rounds = { name, size, waiting: new Map(), last: 0, closed: aborted }
      groups.set(name, rounds)
      return rounds
    }
    const world = open(worldGroup, () => link.worldSize)
    const inWorld = (member: number) => Number.isInteger(member) && member >= 0 && member < link.worldSize

    const answer = (group: string, round: number, exit: Answer) => {
      const waiting = groups.get(group)?.waiting
      waiting?.get(round)?.(exit)
      waiting?.delete(round)
    }
    const release = ({ group, payloads, round }: Release) => answer(group, round, Exit.succeed(payloads))
    const closeAll = (reason: string) =>
      Effect.suspend(() => {
        const error = () => new CollectiveAbortedError({ ranks: [], reason })
        aborted ??= error
        return Effect.forEach([...groups.values()], (rounds) => close(rounds, error), { discard: true })
      })

    yield* link.on("Release", (message) => Effect.sync(() => release(message)))
    yield* link.on("Refuse", ({ error, group, round }) => Effect.sync(() => answer(group, round, Exit.fail(error))))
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
        const rounds = open(name, () => ranks.length)
        yield* link.send({ _tag: "OpenGroup", group: name, ranks })
        const destroy = Effect.suspend(() => {
          if (groups.get(name) !== rounds) return Effect.void
          groups.delete(name)
          const error = () => new CollectiveAbortedError({ ranks: [rank], reason: `the group "${name}" was destroyed` })
          return Effect.zipRight(link.send({ _tag: "CloseGroup", group: name }), close(rounds, error))
        })
        const group = makeGroup(link, rounds, ranks[0] ?? rank, (member) => ranks.includes(member))
        return Object.assign(group, { name, ranks, destroy }) satisfies Subgroup
      })

    const abort = (cause: JobError) =>
      Effect.suspend(() => {
        abortedBy ??= cause
        return closeAll(cause.message)
      })
    const needsReinit = Effect.sync(() => world.closed !== undefined)
    const everyone = makeGroup(link, world, 0, inWorld)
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
