/** A `Collective` whose other ranks exist only as the values that they would give. */
import * as Effect from "effect/Effect"
import * as Schema from "effect/Schema"
import { CollectiveAbortedError, type CollectiveError, CollectiveUsageError } from "../../../errors/collective.js"
import type { Collective, Group, NumericArray } from "../../../services/Collective.js"
import { ElementType, type ReduceOp } from "../../../services/protocol/collective.js"
import { arrayTypes, bytesOf, reduce } from "../../../services/protocol/reduce.js"

/** What another rank gives to a call. `own` is what the rank under test gave. */
export type Peers = (call: {
  readonly rank: number
  readonly operation: "broadcast" | "allGather" | "allReduce"
  readonly own: unknown
}) => unknown

type Place = Pick<Collective["Type"], "attempt" | "rank" | "worldSize">

const makeGroup = (
  self: number,
  ranks: ReadonlyArray<number>,
  peers: Peers,
  closed: () => string | undefined
): Group => {
  const misuse = (operation: string, reason: string) => new CollectiveUsageError({ ranks: [self], operation, reason })
  const open = Effect.suspend(() => {
    const reason = closed()
    return reason === undefined ? Effect.void : new CollectiveAbortedError({ ranks: [], reason })
  })
  const given = (operation: Parameters<Peers>[0]["operation"], own: unknown, rank: number) =>
    Effect.map(open, () => (rank === self ? own : peers({ rank, operation, own })))
  const through = <A, I, R>(
    operation: "broadcast" | "allGather",
    schema: Schema.Schema<A, I, R>,
    own: unknown,
    rank: number
  ) =>
    Effect.flatMap(given(operation, own, rank), (value) =>
      Effect.flatMap(Schema.encodeUnknown(schema)(value), Schema.decode(schema)).pipe(
        Effect.mapError(({ message }) => {
          const hint = rank === self ? "" : " (set it with the peers of TestWorker.layer)"
          return misuse(operation, `the value of rank ${rank} does not fit the Schema${hint}: ${message}`)
        })
      )
    )

  const combine = Effect.fnUntraced(function* (own: number | NumericArray, op: ReduceOp) {
    const mine = typeof own === "number" ? Float64Array.of(own) : own
    const type = ElementType.literals.find((type) => mine instanceof arrayTypes[type])
    if (type === undefined) return yield* misuse("allReduce", "it takes a number or a typed array of numbers")
    const parts = yield* Effect.forEach(ranks, (rank) =>
      Effect.flatMap(given("allReduce", own, rank), (value) => {
        const part = typeof value === "number" ? Float64Array.of(value) : value
        return part instanceof arrayTypes[type] && part.length === mine.length
          ? Effect.succeed(bytesOf(part))
          : misuse("allReduce", `the value of rank ${rank} has another type or length`)
      })
    )
    const total = new arrayTypes[type](mine.length)
    reduce(op, type, parts, bytesOf(total))
    return typeof own === "number" ? total[0] : total
  })
  function allReduce(value: number, op?: ReduceOp): Effect.Effect<number, CollectiveError>
  function allReduce<T extends NumericArray>(values: T, op?: ReduceOp): Effect.Effect<T, CollectiveError>
  function allReduce(value: number | NumericArray, op: ReduceOp = "sum"): Effect.Effect<unknown, CollectiveError> {
    return combine(value, op)
  }

  return {
    barrier: open,
    broadcast: (schema, value, { root = ranks[0] ?? self } = {}) =>
      ranks.includes(root)
        ? through("broadcast", schema, value, root)
        : misuse("broadcast", `the root, ${root}, is not in the group`),
    allGather: (schema, value) => Effect.forEach(ranks, (rank) => through("allGather", schema, value, rank)),
    allReduce
  }
}

export const makeWithPeers = (place: Place, peers: Peers): Collective["Type"] => {
  const { rank, worldSize } = place
  const world = Array.from({ length: worldSize }, (_, member) => member)
  let aborted: string | undefined
  return {
    ...place,
    ...makeGroup(rank, world, peers, () => aborted),
    subgroup: (name, members) =>
      Effect.suspend(() => {
        const ranks = [...new Set(members)].sort((a, b) => a - b)
        if (!ranks.includes(rank) || ranks.some((member) => world[member] === undefined)) {
          const reason = `its ranks must be from 0 to ${worldSize - 1}, and include the caller's`
          return new CollectiveUsageError({ ranks: [rank], operation: "subgroup", reason })
        }
        let destroyed: string | undefined
        const destroy = Effect.sync(() => {
          destroyed = `rank ${rank} destroyed the group "${name}"`
        })
        return Effect.succeed({ ...makeGroup(rank, ranks, peers, () => aborted ?? destroyed), name, ranks, destroy })
      }),
    abort: (cause) =>
      Effect.sync(() => {
        aborted ??= cause.message
      }),
    needsReinit: Effect.sync(() => aborted !== undefined)
  }
}
