import * as Either from "effect/Either"
import * as Schema from "effect/Schema"
import { Digits, decode, type Fault, fault, list, missingKey, Name, object } from "../json.js"
import { checkCount, checkNotEmpty, checkUnique, type Device, ifPresent, type RankTable } from "./model.js"

/* The old form, without a version. A lab table has one device an instance and gives its rank; a cloud table gives none. */

const digits = Schema.optional(Digits)

const Entry = object({
  device_id: Digits,
  device_ip: Schema.optional(Schema.String.annotations({ message: () => "a string" }))
})
type Entry = typeof Entry.Type

const Instance = object({ server_id: Name, pod_name: Schema.optional(Name), rank_id: digits, devices: list(Entry) })
type Instance = typeof Instance.Type

const Table = object({
  group_count: digits,
  para_plane_nic_num: digits,
  group_list: list(
    object({
      device_num: digits,
      device_count: digits,
      server_num: digits,
      instance_count: digits,
      instance_list: list(Instance)
    })
  )
})
type Table = typeof Table.Type

const countsOf = (instances: ReadonlyArray<Instance>) => {
  const devices = instances.reduce((sum, instance) => sum + instance.devices.length, 0)
  const servers = new Set(instances.map(({ server_id }) => server_id)).size
  return { device_num: devices, device_count: devices, server_num: servers, instance_count: instances.length }
}

const counted = [
  ["device_num", "devices"],
  ["device_count", "devices"],
  ["server_num", "servers"],
  ["instance_count", "instances"]
] as const

const checkShape = (table: Table, lab: boolean): Either.Either<void, Fault> =>
  Either.gen(function* () {
    yield* checkNotEmpty(["group_list"], table.group_list)
    yield* checkCount(["group_count"], table.group_count, table.group_list.length, "groups")
    for (const [g, group] of table.group_list.entries()) {
      yield* checkNotEmpty(["group_list", g, "instance_list"], group.instance_list)
      for (const [i, { devices, rank_id }] of group.instance_list.entries()) {
        const path = ["group_list", g, "instance_list", i]
        yield* checkNotEmpty([...path, "devices"], devices)
        if (lab && rank_id === undefined) yield* Either.left(missingKey(table, path, "rank_id"))
        if (lab && devices.length > 1) yield* fault([...path, "devices"], "an instance with a rank_id has one device")
      }
      const counts = countsOf(group.instance_list)
      for (const [key, what] of counted) yield* checkCount(["group_list", g, key], group[key], counts[key], what)
      const pods = group.instance_list.map(
        ({ pod_name }, i) => [pod_name, ["group_list", g, "instance_list", i, "pod_name"]] as const
      )
      yield* checkUnique("pod", pods)
    }
  })

const rewrite = (table: Table, rankOf: (entry: Entry) => number | undefined) => {
  const groups = table.group_list.flatMap((group) => {
    const instances = group.instance_list.flatMap((instance) => {
      const devices = instance.devices.filter((entry) => rankOf(entry) !== undefined)
      const rank = devices[0] && rankOf(devices[0])
      return rank === undefined ? [] : [{ ...instance, ...ifPresent(instance, { rank_id: rank }), devices }]
    })
    return instances.length === 0
      ? []
      : [{ ...group, ...ifPresent(group, countsOf(instances)), instance_list: instances }]
  })
  return { ...table, ...ifPresent(table, { group_count: groups.length }), group_list: groups }
}

export const readGroupList = (json: object): Either.Either<RankTable, Fault> =>
  Either.gen(function* () {
    const table = yield* decode(Table, json)
    // HCCL goes by deploy_mode. Ranks that are given are honoured without it too, rather than silently recounted.
    const lab =
      "deploy_mode" in json || table.group_list.some((group) => group.instance_list.some((one) => one.rank_id))
    yield* checkShape(table, lab)

    const found = new Map<string, Array<{ entry: Entry; instance: Instance; at: Device["path"]; index: number }>>()
    for (const [g, group] of table.group_list.entries()) {
      for (const [i, instance] of group.instance_list.entries()) {
        const own = found.get(instance.server_id) ?? []
        for (const [index, entry] of instance.devices.entries())
          own.push({ entry, instance, at: ["group_list", g, "instance_list", i], index })
        found.set(instance.server_id, own)
      }
    }
    // A cloud table's ranks count up server by server, by rising device id.
    const ranks = new Map<Entry, number>()
    const servers = [...found].map(([id, own]) => ({
      id,
      addresses: [id],
      devices: own
        .sort((a, b) => Number(a.entry.device_id) - Number(b.entry.device_id))
        .map(({ at, entry, index, instance }): Device => {
          const rank = lab ? Number(instance.rank_id) : ranks.size
          ranks.set(entry, rank)
          const address = entry.device_ip || undefined
          return {
            rank,
            id: Number(entry.device_id),
            address,
            path: [...at, "devices", index],
            rankPath: [...at, "rank_id"]
          }
        })
    }))
    return {
      format: lab ? "group_list (lab)" : "group_list (cloud)",
      servers,
      rewrite: (renumbered) => rewrite(table, (entry) => renumbered.get(ranks.get(entry) ?? -1))
    }
  })
