import * as Either from "effect/Either"
import * as Schema from "effect/Schema"
import { Digits, decode, type Fault, fault, list, missingKey, Name, object, quote } from "../json.js"
import { checkCount, checkNotEmpty, checkUnique, ifPresent, type RankTable } from "./model.js"

/* Versions 1.0 and 1.2. */

const digits = Schema.optional(Digits)
const address = Schema.optional(Schema.String.annotations({ message: () => "a string" }))

const Device = object({
  device_id: Digits,
  rank_id: Digits,
  device_ip: address,
  super_device_id: digits,
  host_port: digits,
  device_port: digits,
  device_vnic_port: digits,
  backup_device_port: digits
})

const Table = object({
  server_count: digits,
  server_list: list(
    object({
      server_id: Name,
      host_ip: address,
      server_ip: address,
      container_ip: address,
      pod_ip: address,
      device: list(Device)
    })
  ),
  super_pod_list: Schema.optional(list(object({ super_pod_id: Name, server_list: list(object({ server_id: Name })) })))
})
type Table = typeof Table.Type

const checkSuperPods = (table: Table): Either.Either<void, Fault> =>
  Either.gen(function* () {
    const pods = table.super_pod_list
    if (pods === undefined) return yield* Either.left(missingKey(table, [], "super_pod_list"))
    const servers = new Map(table.server_list.map((server, index) => [server.server_id, { server, index }]))
    const members = pods.flatMap((pod, p) =>
      pod.server_list.map(
        ({ server_id }, s) => [server_id, ["super_pod_list", p, "server_list", s, "server_id"]] as const
      )
    )
    yield* checkUnique(
      "super pod",
      pods.map((pod, p) => [pod.super_pod_id, ["super_pod_list", p, "super_pod_id"]])
    )
    yield* checkUnique("server", members)
    const stranger = members.find(([id]) => !servers.has(id))
    if (stranger) return yield* fault(stranger[1], `the server ${quote(stranger[0])} is not in server_list`)
    const placed = new Set(members.map(([id]) => id))
    const left = table.server_list.find(({ server_id }) => !placed.has(server_id))
    if (left) return yield* fault(["super_pod_list"], `the server ${quote(left.server_id)} is in no super pod`)

    for (const pod of pods) {
      const devices = pod.server_list
        .flatMap(({ server_id }) => servers.get(server_id) ?? [])
        .flatMap(({ index, server }) =>
          server.device.map((device, d) => ({ device, path: ["server_list", index, "device", d] }))
        )
      const bare = devices.find(({ device }) => device.super_device_id === undefined)
      if (bare) return yield* Either.left(missingKey(table, bare.path, "super_device_id"))
      yield* checkUnique(
        "super device id",
        devices.map(({ device, path }) => [device.super_device_id, [...path, "super_device_id"]])
      )
    }
  })

const rewrite = (table: Table, renumbered: ReadonlyMap<number, number>) => {
  const servers = table.server_list
    .map((server) => ({
      ...server,
      device: server.device.flatMap((device) => {
        const rank = renumbered.get(Number(device.rank_id))
        return rank === undefined ? [] : [{ ...device, rank_id: `${rank}` }]
      })
    }))
    .filter(({ device }) => device.length > 0)
  const kept = new Set(servers.map(({ server_id }) => server_id))
  const pods = table.super_pod_list
    ?.map((pod) => ({ ...pod, server_list: pod.server_list.filter(({ server_id }) => kept.has(server_id)) }))
    .filter(({ server_list }) => server_list.length > 0)
  return {
    ...table,
    ...ifPresent(table, { server_count: servers.length }),
    server_list: servers,
    ...(pods && { super_pod_list: pods })
  }
}

export const readServerList = (json: object, version: "1.0" | "1.2"): Either.Either<RankTable, Fault> =>
  Either.gen(function* () {
    const table = yield* decode(Table, { ...json, version })
    const { server_count, server_list } = table
    yield* checkNotEmpty(["server_list"], server_list)
    yield* checkCount(["server_count"], server_count, server_list.length, "servers")
    yield* checkUnique(
      "server",
      server_list.map(({ server_id }, s) => [server_id, ["server_list", s, "server_id"]])
    )
    for (const [s, { device }] of server_list.entries()) yield* checkNotEmpty(["server_list", s, "device"], device)
    if (version === "1.2") yield* checkSuperPods(table)
    return {
      format: version,
      servers: server_list.map((server, s) => ({
        id: server.server_id,
        addresses: [server.server_id, server.host_ip, server.server_ip, server.container_ip, server.pod_ip].flatMap(
          (one) => one || []
        ),
        devices: server.device.map((device, d) => ({
          rank: Number(device.rank_id),
          id: Number(device.device_id),
          address: device.device_ip || undefined,
          path: ["server_list", s, "device", d],
          rankPath: ["server_list", s, "device", d, "rank_id"]
        }))
      })),
      rewrite: (renumbered) => rewrite(table, renumbered)
    }
  })
