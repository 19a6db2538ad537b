import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import * as Schema from "effect/Schema"
import { type CollectiveError, CollectiveUsageError } from "../../errors/collective.js"
import type { Group, NumericArray, ReduceOptions } from "../../services/Collective.js"
import {
  ElementType,
  maxArrayBytes,
  maxPayloadBytes,
  type Operation,
  payloadLimit,
  ReduceOp
} from "../../services/protocol/collective.js"
import { arrayTypes, bytesOf, elementsOf, fromPayload, toPayload } from "../../services/protocol/reduce.js"
import { toSchema } from "../../services/protocol/schema.js"
import type { WorkerLink } from "../../services/WorkerLink.js"
import { maxInlineBytes, sizeOf, takeApart, type WithArrays, withEmptyArrays } from "./arrays.js"
import { makeCallOrder, type Take } from "./callOrder.js"
import type { OpenRound, OpenRounds } from "./openRounds.js"
import { makeTransfer, type Transfer } from "./transfer.js"

export interface Membership {
  readonly name: string
  readonly lowest: number
  readonly size: () => number
  readonly has: (rank: number) => boolean
  /** Whether its members can be expected to run their concurrent calls from the same items of an `Effect.all`. */
  readonly branchesAlike: () => boolean
}

/** What a rank puts into a round. */
type Given = WithArrays<string | undefined>

/** What the round's payloads become: arrays to fill, if any, and then the call's result. */
interface Received<A, R> {
  readonly targets: ReadonlyArray<ReadonlyArray<Uint8Array>>
  readonly result: Effect.Effect<A, CollectiveError, R>
}

const nothing: Given = { value: undefined, arrays: [] }
const isReduceOp = Schema.is(ReduceOp)
const isEmpty = (arrays: ReadonlyArray<unknown>) => arrays.length === 0
const ready = <A>(result: A): Received<A, never> => ({ targets: [], result: Effect.succeed(result) })

/** An `allReduce` has overwritten its copy's first `from` bytes with the result. */
const isSame = (before: Given, now: Given, from: number) => {
  const isEqual = (array: Uint8Array, index: number) =>
    Buffer.compare(array.subarray(from), (before.arrays[index] ?? array).subarray(from)) === 0
  return before.value === now.value && now.arrays.every(isEqual)
}

const copyOf = (array: Uint8Array) => {
  const copy = Buffer.allocUnsafeSlow(array.length)
  copy.set(array)
  return copy
}

/** The four calls of a group. */
export const makeGroup = (link: WorkerLink["Type"], rounds: OpenRounds, members: Membership): Group => {
  const misuse = (operation: string, reason: string, limit?: number) =>
    new CollectiveUsageError({ ranks: [link.rank], operation, reason, ...(limit === undefined ? {} : { limit }) })

  const call = makeCallOrder((operation, reason) =>
    Effect.suspend(() => {
      const closed = rounds.closedBy()
      if (closed !== undefined) return Effect.fail(closed)
      const error = misuse(operation, `${reason}. It has lost its place in the group "${members.name}"`)
      rounds.close(() => error)
      const tell = Effect.uninterruptible(link.send({ _tag: "CloseGroup", group: members.name, error }))
      return Effect.zipRight(tell, Effect.fail(error))
    })
  )

  const tooLarge = (operation: Operation, { arrays, value = "" }: Given) => {
    const [bytes, limit] = [Buffer.byteLength(value), payloadLimit(operation, members.size())]
    if (bytes > limit) {
      return misuse(operation._tag, `the payload is ${bytes} bytes once encoded, and the limit is ${limit}`, limit)
    }
    if (sizeOf(arrays) <= maxArrayBytes) return undefined
    const reason = `its arrays have ${sizeOf(arrays)} bytes, and the limit is ${maxArrayBytes}. Send them in several calls`
    return misuse(operation._tag, reason, maxArrayBytes)
  }

  const take =
    <A, R>(
      operation: Operation,
      give: Effect.Effect<Given, CollectiveError, R>,
      receive: (payloads: ReadonlyArray<string>, copies: ReadonlyArray<Uint8Array>) => Received<A, R>,
      inPlace = false
    ): Take<A, R> =>
    ({ again, branch, overtakes }, took) =>
      Effect.flatMap(give, (own) => {
        // A call that is refused here takes no round's number, so the worker can try again with less.
        const refusal = tooLarge(operation, own)
        if (refusal !== undefined) return Effect.fail(refusal)
        const small = isEmpty(own.arrays)
        // A copy lets the worker change its arrays while the call waits. A very large one would hold the event loop.
        const copied = small || (!inPlace && sizeOf(own.arrays) <= maxPayloadBytes)
        const given = copied && !small ? { ...own, arrays: own.arrays.map(copyOf) } : own

        let transfer: Transfer | undefined
        const whyNotRetried = (now: Given) => {
          if (!copied && transfer !== undefined) return "it is retried with part of its arrays already sent"
          const overwritten = operation._tag === "allReduce" ? (transfer?.filled() ?? 0) : 0
          // Arrays that were not copied have yet to be read, and are sent as they are now.
          const same = copied ? isSame(given, now, overwritten) : now.value === given.value
          return same ? undefined : "it is retried with another value"
        }
        const finish = (round: OpenRound, { result, targets }: Received<A, R>) => {
          if (targets.every(isEmpty)) {
            round.leave()
            return result
          }
          transfer = makeTransfer(round, { operation, members: members.size(), source: given.arrays, targets })
          return Effect.flatMap(transfer.run, () => {
            round.leave()
            return result
          })
        }
        const fields = {
          operation,
          payload: given.value,
          chunked: small ? undefined : true,
          overtakes,
          again,
          branch: members.branchesAlike() ? branch : undefined
        }
        return rounds.join(fields, (round) => {
          let rest: Effect.Effect<A, CollectiveError, R> | undefined
          took({
            result: Effect.flatMap(round.payloads, (payloads) => {
              rest ??= finish(round, receive(payloads, copied ? given.arrays : []))
              return rest
            }),
            whyNotRetried: Effect.map(give, whyNotRetried),
            canBeLeft: () => small && !round.isRefused()
          })
        })
      })

  const encode = <A, I, R>(operation: string, schema: Schema.Schema<A, I, R>, value: unknown) =>
    Effect.suspend(() => Schema.encodeUnknown(schema)(value)).pipe(
      Effect.flatMap((encoded) => Effect.try({ try: () => takeApart(encoded), catch: (cause) => cause })),
      Effect.mapError((cause) => misuse(operation, `the value does not fit its Schema, or cannot be sent: ${cause}`))
    )

  const decode = <A, I, R>(
    operation: string,
    schema: Schema.Schema<A, I, R>,
    texts: ReadonlyArray<string>,
    pick: (values: ReadonlyArray<unknown>) => unknown
  ): Received<A, R> => {
    const unfit = (cause: unknown) => misuse(operation, `a received value does not fit this rank's Schema: ${cause}`)
    const parts = Either.try(() => texts.map(withEmptyArrays))
    if (Either.isLeft(parts)) return { targets: [], result: Effect.fail(unfit(parts.left)) }
    const decoded = Effect.suspend(() => Schema.decodeUnknown(schema)(pick(parts.right.map(({ value }) => value))))
    return { targets: parts.right.map(({ arrays }) => arrays), result: Effect.mapError(decoded, unfit) }
  }

  const reduce = (values: NumericArray, op: ReduceOp, inPlace = false) => {
    const type = ElementType.literals.find((type) => values instanceof arrayTypes[type])
    if (type === undefined) return Effect.fail(misuse("allReduce", "it takes a number or a typed array of numbers"))
    if (!isReduceOp(op)) return Effect.fail(misuse("allReduce", `the operations are ${ReduceOp.literals.join(", ")}`))
    const { length } = values
    const inline = values.byteLength <= maxInlineBytes
    const give = Effect.sync(() =>
      inline ? { value: toPayload(values), arrays: [] } : { value: undefined, arrays: [bytesOf(values)] }
    )
    const receive = ([text = ""]: ReadonlyArray<string>, [copy]: ReadonlyArray<Uint8Array>) => {
      if (inline && !inPlace) return ready(fromPayload(type, text))
      // A chunk's result comes only once that chunk has been read, so the result can take its place.
      const bytes = inPlace ? bytesOf(values) : (copy ?? Buffer.allocUnsafeSlow(values.byteLength))
      if (inline) bytes.set(Buffer.from(text, "base64"))
      return { targets: inline ? [] : [[bytes]], result: Effect.succeed(inPlace ? values : elementsOf(type, bytes)) }
    }
    const operation = { _tag: "allReduce", op, type, length } as const
    return call("allReduce", `${op} ${type} ${length}`, take(operation, give, receive, inPlace))
  }

  function allReduce(value: number, op?: ReduceOp): Effect.Effect<number, CollectiveError>
  function allReduce<T extends NumericArray>(
    values: T,
    op?: ReduceOp,
    options?: ReduceOptions
  ): Effect.Effect<T, CollectiveError>
  function allReduce(
    value: number | NumericArray,
    op: ReduceOp = "sum",
    options?: ReduceOptions
  ): Effect.Effect<unknown, CollectiveError> {
    if (typeof value === "number") return Effect.map(reduce(Float64Array.of(value), op), ([x]) => x)
    return reduce(value, op, options?.inPlace)
  }

  const passed = ready<void>(undefined)
  const barrier = take({ _tag: "barrier" }, Effect.succeed(nothing), () => passed)

  return {
    // Each use is a call of its own, so that the next barrier is not taken for a retry of an interrupted one.
    get barrier() {
      return call("barrier", "barrier", barrier)
    },
    broadcast: (schema, value, options) => {
      const root = options?.root ?? members.lowest
      const give = Effect.suspend(() => {
        if (root === link.rank) return encode("broadcast", schema, value)
        if (members.has(root)) return Effect.succeed(nothing)
        return Effect.fail(misuse("broadcast", `the root, ${root}, is not in the group "${members.name}"`))
      })
      const receive = (texts: ReadonlyArray<string>) => decode("broadcast", schema, texts, ([only]) => only)
      return call("broadcast", `${root} ${value === undefined}`, take({ _tag: "broadcast", root }, give, receive))
    },
    allGather: (schema, value) => {
      const each = Schema.Array(toSchema(schema))
      const receive = (texts: ReadonlyArray<string>) => decode("allGather", each, texts, (all) => all)
      return call("allGather", "allGather", take({ _tag: "allGather" }, encode("allGather", schema, value), receive))
    },
    allReduce
  }
}
