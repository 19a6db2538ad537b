import * as Either from "effect/Either"
import * as Predicate from "effect/Predicate"
import * as Schema from "effect/Schema"
import { readIfPresent } from "./files.js"
import { Digits, decode, type Fault, fault, list, Name, object, parseJson } from "./json.js"

const FaultNpus = object({ FaultRankIds: list(Digits) })

/** The device plug-in gives -1 for a device that has no rank. */
const Reset = object({
  RankList: list(object({ RankId: Schema.Union(Digits, Schema.Literal(-1)), Status: Schema.optional(Name) }))
})

/** The ranks named in a `fault-npus` or a `reset.json`. */
export const faultyRanks = (json: unknown): Either.Either<ReadonlyArray<number>, Fault> => {
  const file = Predicate.isRecord(json) ? json : {}
  // Their writers are Go programs, to which an empty list is null.
  if (file.FaultRankIds === null || file.RankList === null) return Either.right([])
  if ("FaultRankIds" in file) return Either.map(decode(FaultNpus, file), ({ FaultRankIds }) => FaultRankIds.map(Number))
  if ("RankList" in file) {
    return Either.map(decode(Reset, file), ({ RankList }) =>
      RankList.filter(({ RankId, Status }) => RankId !== -1 && Status !== "recovered").map(({ RankId }) =>
        Number(RankId)
      )
    )
  }
  if (file.status === "initializing" || (file === json && Object.keys(file).length === 0)) return Either.right([])
  const keys = Object.keys(file).slice(0, 5).join(", ").slice(0, 100) || "none"
  return fault([], `a fault file has the key FaultRankIds (fault-npus) or RankList (reset.json); this one has: ${keys}`)
}

/** Until something fails, there may be no fault file, or an empty one. */
export const readFaults = (file: string): Either.Either<ReadonlyArray<number>, Fault> =>
  Either.flatMap(readIfPresent(file), (text) =>
    text?.trim() ? Either.flatMap(parseJson(text), faultyRanks) : Either.right([])
  )
