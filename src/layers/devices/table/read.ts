import { isIP } from "node:net"
import * as Either from "effect/Either"
import * as Predicate from "effect/Predicate"
import { type Fault, fault, formatPath, missingKey, pending, quote } from "../json.js"
import { readGroupList } from "./groupList.js"
import { checkUnique, type RankTable } from "./model.js"
import { readServerList } from "./serverList.js"

const readForm = (json: Record<PropertyKey, unknown>): Either.Either<RankTable, Fault> => {
  const { status, version } = json
  if (status === "initializing") return pending(["status"], "the table is still initializing")
  if (version === "1.0" || version === 1) return readServerList(json, "1.0")
  if (version === "1.2" || version === 1.2) return readServerList(json, "1.2")
  if (version !== undefined) {
    const name = typeof version === "number" ? version.toFixed(1) : quote(version)
    return fault(["version"], `version ${name} is not supported; Regroup reads 1.0, 1.2 and tables with a group_list`)
  }
  return "server_list" in json ? Either.left(missingKey(json, [], "version")) : readGroupList(json)
}

const checkStatus = (json: Record<PropertyKey, unknown>): Either.Either<void, Fault> => {
  if (json.status === undefined) return Either.left(missingKey(json, [], "status"))
  if (json.status === "completed") return Either.void
  return fault(["status"], `it must be "completed" or "initializing", not ${quote(json.status)}`)
}

/** The rules that every form shares. */
const checkDevices = ({ servers }: RankTable): Either.Either<void, Fault> =>
  Either.gen(function* () {
    const devices = servers.flatMap((server) => server.devices)
    for (const server of servers) {
      yield* checkUnique(
        "device id",
        server.devices.map(({ id, path }) => [id, [...path, "device_id"]])
      )
    }
    yield* checkUnique(
      "rank",
      devices.map(({ rank, rankPath }) => [rank, rankPath])
    )
    const beyond = devices.find(({ rank }) => rank >= devices.length)
    if (beyond !== undefined) {
      const given = new Set(devices.map(({ rank }) => rank))
      const gap = devices.findIndex((_, rank) => !given.has(rank))
      const rule = `${devices.length} devices must have the ranks 0 to ${devices.length - 1}`
      return yield* fault(
        beyond.rankPath,
        `the ranks have a gap: ${rule}, but rank ${gap} is missing and this is ${beyond.rank}`
      )
    }
    // Text that is no address, such as a masked one, tells nothing by being repeated.
    const addressed = devices.filter(({ address }) => isIP(address ?? "") !== 0)
    yield* checkUnique(
      "device address",
      addressed.map(({ address, path }) => [address, [...path, "device_ip"]])
    )
    const alien = addressed.find(({ address }) => isIP(address ?? "") !== isIP(addressed[0]?.address ?? ""))
    if (alien !== undefined && servers.length > 1) {
      return yield* fault([...alien.path, "device_ip"], "a table of several servers cannot mix IPv4 and IPv6 addresses")
    }
  })

/** What HCCL may object to, but is no reason to refuse the table. */
export const warningsFor = ({ format, servers }: RankTable): ReadonlyArray<string> => {
  const devices = servers.flatMap((server) => server.devices)
  const about = (found: typeof devices, describe: (first: (typeof devices)[number]) => string) =>
    found.slice(0, 1).map((first) => `${describe(first)}${found.length > 1 ? ` (and ${found.length - 1} more)` : ""}`)
  const needAddresses = servers.length > 1 && format !== "1.2"
  const uneven = format !== "1.2" && new Set(servers.map((server) => server.devices.length)).size > 1
  return [
    ...about(
      devices.filter(({ address }) => address !== undefined && isIP(address) === 0),
      ({ address, path }) => `${formatPath([...path, "device_ip"])}: ${quote(address)} is not an IP address`
    ),
    ...about(
      devices.filter(({ address }) => needAddresses && address === undefined),
      ({ path }) => `${formatPath(path)}: there is no device_ip, which devices need to reach other servers`
    ),
    ...(uneven ? ["$: the servers have unequal numbers of devices, which HCCL accepts only on 910B and A3"] : [])
  ]
}

export const readTable = (json: unknown): Either.Either<RankTable, Fault> =>
  Either.gen(function* () {
    if (!Predicate.isRecord(json)) return yield* fault([], `a rank table is a JSON object, not ${quote(json)}`)
    const table = yield* readForm(json)
    yield* checkStatus(json)
    yield* checkDevices(table)
    return table
  })
