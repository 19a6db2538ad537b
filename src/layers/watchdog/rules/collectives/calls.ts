import { type Join, type JoinChunk, type Operation, payloadLimit } from "../../../../services/protocol/collective.js"
import { arrayTypes, reduce } from "../../../../services/protocol/reduce.js"

/* What the members ask of one round: whether their calls are sound and agree, and what they get. */

export type Call = typeof Join.Type | typeof JoinChunk.Type

const describeOperation = (operation: Operation): string => {
  if (operation._tag === "broadcast") return `broadcast from rank ${operation.root}`
  if (operation._tag === "allReduce") return `allReduce (${operation.op} of ${operation.length} ${operation.type})`
  return operation._tag
}

/** Two calls that read differently do not match. */
export const describeCall = (call: Call): string => {
  const operation = describeOperation(call.operation)
  const reduces = call.operation._tag === "allReduce"
  if (call._tag === "JoinChunk") return reduces ? `${operation} with a chunk of ${call.bytes.length} bytes` : operation
  const form = reduces && call.chunked ? `${operation} in chunks` : operation
  return call.overtakes ? `${form} ahead of ${call.overtakes} like it in other fibers` : form
}

/** Why the call cannot be served, if it cannot. */
export const flawOf = (call: Call, members: ReadonlyArray<number>): string | undefined => {
  const { operation } = call
  const limit = payloadLimit(operation, members.length)
  const bytes = call._tag === "Join" ? Buffer.byteLength(call.payload ?? "") : call.bytes.length
  if (bytes > limit) return `its payload has ${bytes} bytes, and the limit is ${limit}`
  if (operation._tag === "broadcast" && !members.includes(operation.root)) {
    return `the root, rank ${operation.root}, is not in the group`
  }
  if (operation._tag !== "allReduce") return undefined
  const size = arrayTypes[operation.type].BYTES_PER_ELEMENT
  if (call._tag === "JoinChunk")
    return bytes % size === 0 ? undefined : `its chunk is not elements of ${operation.type}`
  const fits = call.chunked || bytesIn(call).length === operation.length * size
  return fits ? undefined : `its payload is not ${operation.length} elements of ${operation.type}`
}

const textIn = (call: Call | undefined) => (call?._tag === "Join" ? call.payload : undefined) ?? ""

const bytesIn = (call: Call | undefined) =>
  call?._tag === "JoinChunk" ? call.bytes : Buffer.from(textIn(call), "base64")

type Calls = ReadonlyMap<number, Call>

/** The calls whose values make the result, in rank order. */
const givers = ({ operation }: Call, members: ReadonlyArray<number>, calls: Calls) => {
  if (operation._tag === "barrier") return []
  return (operation._tag === "broadcast" ? [operation.root] : members).map((rank) => calls.get(rank))
}

/** What every member gets, once all have made a call that matches `call`. */
export const releaseOf = (call: Call, members: ReadonlyArray<number>, calls: Calls) => {
  const { group, operation, round } = call
  const given = givers(call, members, calls)
  const reduced = () =>
    operation._tag === "allReduce" ? reduce(operation.op, operation.type, given.map(bytesIn)) : undefined
  if (call._tag === "Join") {
    const payloads = operation._tag === "allReduce" ? [reduced()?.toString("base64") ?? ""] : given.map(textIn)
    return { _tag: "Release", group, round, payloads } as const
  }
  const bytes = reduced() ?? (given.length === 1 ? bytesIn(given[0]) : Buffer.concat(given.map(bytesIn)))
  return { _tag: "ReleaseChunk", group, round, chunk: call.chunk, bytes } as const
}

interface Described {
  readonly rank: number
  readonly operation: string
}

/** The ranks whose call is not the commonest. With no commonest call, none can be cleared. */
export const minorityOf = (calls: ReadonlyArray<Described>): ReadonlyArray<number> => {
  const counts = new Map<string, number>()
  for (const { operation } of calls) counts.set(operation, (counts.get(operation) ?? 0) + 1)
  const [first, second] = [...counts].sort(([, a], [, b]) => b - a)
  const commonest = first?.[1] === second?.[1] ? undefined : first?.[0]
  return calls
    .filter(({ operation }) => operation !== commonest)
    .map(({ rank }) => rank)
    .sort((a, b) => a - b)
}

/** Each rank's call in a round that does not match, and the ranks to blame. */
export const disagreement = (
  calls: Calls
): { readonly operations: ReadonlyArray<Described>; readonly ranks: ReadonlyArray<number> } => {
  const all = [...calls]
    .sort(([a], [b]) => a - b)
    .map(([rank, call]) => ({ rank, operation: describeCall(call), join: call._tag === "Join" ? call : undefined }))
  const readAlike = all.every(({ operation }) => operation === all[0]?.operation)
  const operations = all.map(({ join, operation, rank }) => ({
    rank,
    operation:
      readAlike && join?.branch ? `${operation} from item ${join.branch.item} of a concurrent Effect` : operation
  }))
  if (readAlike) return { operations, ranks: minorityOf(operations.filter((_, index) => all[index]?.join?.branch)) }
  // A rank that has kept to the order of its calls is not at fault, even if it is in the minority.
  const overtaking = all.filter(({ join }) => join?.overtakes).map(({ rank }) => rank)
  const some = overtaking.length > 0 && overtaking.length < all.length
  return { operations, ranks: some ? overtaking : minorityOf(operations) }
}
