import * as Either from "effect/Either"
import { type Fault, fault, formatPath, type Path, quote } from "../json.js"

export interface Device {
  readonly rank: number
  /** The physical id on its server. */
  readonly id: number
  readonly address: string | undefined
  /** Where the table gives the device, and its rank. */
  readonly path: Path
  readonly rankPath: Path
}

export interface Server {
  readonly id: string
  /** Whatever in the table may be this server's own address. */
  readonly addresses: ReadonlyArray<string>
  readonly devices: ReadonlyArray<Device>
}

/** A rank table in any of its forms. */
export interface RankTable {
  readonly format: "1.0" | "1.2" | "group_list (lab)" | "group_list (cloud)"
  readonly servers: ReadonlyArray<Server>
  /** The table's JSON with only the ranks in `renumbered`, under their new numbers, and with its counts to match. */
  readonly rewrite: (renumbered: ReadonlyMap<number, number>) => unknown
}

/** A count is optional, but one that is given must be right. */
export const checkCount = (path: Path, stated: string | undefined, actual: number, what: string) =>
  stated === undefined || Number(stated) === actual
    ? Either.void
    : fault(path, `it says ${stated}, but the number of ${what} is ${actual}`)

export const checkUnique = (
  what: string,
  entries: Iterable<readonly [value: string | number | undefined, path: Path]>
): Either.Either<void, Fault> => {
  const seen = new Map<string | number, Path>()
  for (const [value, path] of entries) {
    if (value === undefined) continue
    const first = seen.get(value)
    if (first !== undefined)
      return fault(path, `duplicate ${what} ${quote(value)}, first given at ${formatPath(first)}`)
    seen.set(value, path)
  }
  return Either.void
}

export const checkNotEmpty = (path: Path, items: ReadonlyArray<unknown>): Either.Either<void, Fault> =>
  items.length > 0 ? Either.void : fault(path, "the list is empty")

/** New values for the keys that `holder` has. A count that was left out stays out. */
export const ifPresent = (holder: object, counts: Readonly<Record<string, number>>): Record<string, string> =>
  Object.fromEntries(Object.entries(counts).flatMap(([key, count]) => (key in holder ? [[key, `${count}`]] : [])))
