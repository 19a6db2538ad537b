import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as Schema from "effect/Schema"
import { CollectiveAbortedError, type CollectiveError, CollectiveUsageError } from "../../errors/collective.js"
import type { JobError } from "../../errors/job.js"
import type { Collective, Group, NumericArray, Subgroup } from "../../services/Collective.js"
import { ElementType, type Operation, payloadLimit, ReduceOp, worldGroup } from "../../services/protocol/collective.js"
import { arrayTypes, fromPayload, toPayload } from "../../services/protocol/reduce.js"
import type { Release, WorkerLink } from "../../services/WorkerLink.js"
import { fromText, toText } from "./payload.js"

type Payloads = ReadonlyArray<string>
type Answer = Exit.Exit<Payloads, CollectiveError>

/** This rank's side of one group. */
interface Rounds {
  readonly name: string
  readonly size: number
  readonly waiting: Map<number, (answer: Answer) => void>
  last: number
  /** Made only if a call has to fail with it: every rank closes its groups, and an error is dear. */
  closed: (() => CollectiveAbortedError) | undefined
}

const close = (rounds: Rounds, error: () => CollectiveAbortedError) =>
  Effect.sync(() => {
    rounds.closed ??= error
    for (const resume of rounds.waiting.values()) resume(Exit.fail(error()))
    rounds.waiting.clear()
  })

const isReduceOp = Schema.is(ReduceOp)

const makeGroup = (link: WorkerLink["Type"], rounds: Rounds, lowest: number, has: (rank: number) => boolean): Group => {
  const misuse = (operation: string, reason: string) =>
    new CollectiveUsageError({ ranks: [link.rank], operation, reason })

  const join = (operation: Operation, payload?: string) =>
    Effect.suspend((): Effect.Effect<Payloads, CollectiveError> => {
      if (rounds.closed !== undefined) return Effect.failSync(rounds.closed)
      const bytes = payload === undefined ? 0 : Buffer.byteLength(payload)
      // A call that is refused here takes no round's number, so the worker can try again with less.
      const limit = payloadLimit(operation, rounds.size)
      if (bytes > limit) {
        return Effect.fail(
          misuse(operation._tag, `the payload is ${bytes} bytes once encoded, and the limit is ${limit}`)
        )
      }
      const round = ++rounds.last
      // A Deferred would do, but making one is among the dearest steps of a round.
      let early: Answer | undefined
      let settle = (answer: Answer) => {
        early = answer
      }
      rounds.waiting.set(round, (answer) => settle(answer))
      const answer = Effect.async<Payloads, CollectiveError>((resume) => {
        if (early === undefined) settle = resume
        else resume(early)
      })
      return Effect.flatMap(link.send({ _tag: "Join", group: rounds.name, round, operation, payload }), () => answer)
    })

  const encode = <A, I, R>(operation: string, schema: Schema.Schema<A, I, R>, value: unknown) =>
    Schema.encodeUnknown(schema)(value).pipe(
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
    return Effect.map(
      Effect.suspend(() => join({ _tag: "allReduce", op, type, length: values.length }, toPayload(values))),
      ([text = ""]) => fromPayload(type, text)
    )
  }

  function allReduce(value: number, op?: ReduceOp): Effect.Effect<number, CollectiveError>
  function allReduce<T extends NumericArray>(values: T, op?: ReduceOp): Effect.Effect<T, CollectiveError>
  function allReduce(value: number | NumericArray, op: ReduceOp = "sum"): Effect.Effect<unknown, CollectiveError> {
    return typeof value === "number" ? Effect.map(reduce(Float64Array.of(value), op), ([x]) => x) : reduce(value, op)
  }

  return {
    barrier: Effect.asVoid(join({ _tag: "barrier" })),
    broadcast: (schema, value, options) =>
      Effect.gen(function* () {
        const root = options?.root ?? lowest
        if (!has(root)) return yield* misuse("broadcast", `the root, ${root}, is not in the group "${rounds.name}"`)
        const payload = root === link.rank ? yield* encode("broadcast", schema, value) : undefined
        const [text = ""] = yield* join({ _tag: "broadcast", root }, payload)
        return yield* decode("broadcast", schema, () => fromText(text))
      }),
    allGather: (schema, value) =>
      encode("allGather", schema, value).pipe(
        Effect.flatMap((payload) => join({ _tag: "allGather" }, payload)),
        Effect.flatMap((texts) => decode("allGather", Schema.Array(schema), () => texts.map(fromText)))
      ),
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
    const { attempt, rank, worldSize } = link
    const groups = new Map<string, Rounds>()
    let abortedBy: JobError | undefined

    const open = (name: string, size: number, closed: Rounds["closed"]) => {
      const rounds: Rounds = { name, size, waiting: new Map(), last: 0, closed }
      groups.set(name, rounds)
      return rounds
    }
    const world = open(worldGroup, worldSize, undefined)
    const inWorld = (member: number) => Number.isInteger(member) && member >= 0 && member < worldSize

    const answer = (group: string, round: number, exit: Answer) => {
      const waiting = groups.get(group)?.waiting
      waiting?.get(round)?.(exit)
      waiting?.delete(round)
    }
    const release = ({ group, payloads, round }: Release) => answer(group, round, Exit.succeed(payloads))
    const closeAll = (reason: string) =>
      Effect.suspend(() => {
        const error = () => new CollectiveAbortedError({ ranks: [], reason })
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
        if (stranger !== undefined) return yield* misuse(`there is no rank ${stranger} in a world of ${worldSize}`)
        if (!ranks.includes(rank)) return yield* misuse("it is not one of the members")
        if (groups.has(name)) return yield* misuse("a group of that name is open")
        const rounds = open(name, ranks.length, world.closed)
        yield* link.send({ _tag: "OpenGroup", group: name, ranks })
        const destroy = Effect.suspend(() => {
          if (groups.get(name) !== rounds) return Effect.void
          groups.delete(name)
          const error = () => new CollectiveAbortedError({ ranks: [rank], reason: `the group "${name}" was destroyed` })
          return Effect.zipRight(link.send({ _tag: "CloseGroup", group: name }), close(rounds, error))
        })
        const group = makeGroup(link, rounds, ranks[0] ?? rank, (member) => ranks.includes(member))
        return { ...group, name, ranks, destroy } satisfies Subgroup
      })

    const abort = (cause: JobError) =>
      Effect.suspend(() => {
        abortedBy ??= cause
        return closeAll(cause.message)
      })
    const needsReinit = Effect.sync(() => world.closed !== undefined)
    const service = { ...makeGroup(link, world, 0, inWorld), rank, worldSize, attempt, subgroup, abort, needsReinit }
    return { service, abortedBy: () => abortedBy, release }
  })
