import { hostname, networkInterfaces } from "node:os"
import * as Either from "effect/Either"
import type { RankTableError } from "../../../errors/devices.js"
import { quote, refusal } from "../json.js"
import type { RankTable, Server } from "./model.js"

/** This machine's entry in the table. The table's addresses are only compared, never dialled. */
export const findServer = (
  { servers }: RankTable,
  file: string,
  serverId: string | undefined
): Either.Either<Server, RankTableError> => {
  const own = new Set([
    hostname(),
    ...Object.values(networkInterfaces())
      .flatMap((list) => list ?? [])
      .map(({ address }) => address)
  ])
  const matches = servers.filter(({ addresses, id }) =>
    serverId === undefined ? servers.length === 1 || addresses.some((address) => own.has(address)) : id === serverId
  )
  if (matches[0] !== undefined && matches.length === 1) return Either.right(matches[0])
  const ids = `${servers
    .slice(0, 8)
    .map(({ id }) => quote(id))
    .join(", ")}${servers.length > 8 ? ", …" : ""}`
  const cause =
    serverId === undefined
      ? `${matches.length === 0 ? "none" : "more than one"} of its servers has an address of this machine`
      : `it has no server ${quote(serverId)}`
  return Either.left(refusal(file, `${cause}. Set --server-id (serverId) to one of ${ids}`))
}
