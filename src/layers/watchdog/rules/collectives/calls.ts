import { type Join, type JoinChunk, type Operation, payloadLimit } from "../../../../services/protocol/collective.js"
import { arrayTypes } from "../../../../services/protocol/reduce.js"

/* What the members ask of one round: whether their calls are sound, and agree. */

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
  if (call.again) return `${form} again, after an interruption of the fiber that had finished one`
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
  const fits = call.chunked || Buffer.from(call.payload ?? "", "base64").length === operation.length * size
  return fits ? undefined : `its payload is not ${operation.length} elements of ${operation.type}`
}

type Calls = ReadonlyMap<number, Call>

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
  const overtaking = all.filter(({ join }) => join?.overtakes || join?.again).map(({ rank }) => rank)
  const some = overtaking.length > 0 && overtaking.length < all.length
  return { operations, ranks: some ? overtaking : minorityOf(operations) }
}
