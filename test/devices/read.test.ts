import { truncateSync, writeFileSync } from "node:fs"
import { join } from "node:path"
import { describe, expect, it } from "@effect/vitest"
import { Either } from "effect"
import { faultyRanks, readFaults } from "../../src/layers/devices/faults.js"
import { formatJson, limits } from "../../src/layers/devices/json.js"
import { survey } from "../../src/layers/devices/survey.js"
import { workspace } from "../support/job.js"
import { cloud, lab, serverList, superPods } from "./tables.js"

const save = (content: string | Buffer) => {
  const file = join(workspace(), "file.json")
  writeFileSync(file, content)
  return file
}
const read = (content: string | Buffer) => survey({ rankTable: save(content) })
const refused = (content: string | Buffer) => {
  const { error, pending } = Either.getOrThrow(Either.flip(read(content)))
  return { said: `${error.path}: ${error.reason}`, pending }
}
const unchanged = (content: string | Buffer) => {
  const { size, table } = Either.getOrThrow(read(content))
  return table.rewrite(new Map(Array.from({ length: size }, (_, rank) => [rank, rank])))
}
const text = (json: unknown) => JSON.stringify(json, null, 2)

describe("rank tables", () => {
  it.each([
    ["1.0", serverList],
    ["1.2", superPods],
    ["group_list (lab)", lab],
    ["group_list (cloud)", cloud]
  ] as const)("reads %s, and writes numbers back as strings", (format, make) => {
    const { table, warnings } = Either.getOrThrow(read(text(make(2, 2))))
    const devices = table.servers.flatMap((server) =>
      server.devices.map(({ id, rank }) => `${server.id}/${id}=${rank}`)
    )
    expect([table.format, warnings]).toEqual([format, []])
    expect(devices).toEqual(["server-0/0=0", "server-0/1=1", "server-1/0=2", "server-1/1=3"])
    expect(unchanged(text(make(2, 2)).replace(/"(\d+|1\.[02])"/g, "$1"))).toEqual(make(2, 2))
  })

  it("keeps unknown keys at every level, in order and to the last digit", () => {
    const original = `${text(serverList(2)).replace(/("(?:version|server_id|rank_id)")/g, '"extra": 12345678901234567890, $1')}`
    expect(formatJson(unchanged(original)).replace(/\s/g, "")).toBe(original.replace(/\s/g, ""))
  })

  const windows = text(serverList(2)).replaceAll("\n", "\r\n")
  it.each([
    ["a byte-order mark and CRLF", Buffer.from(`\ufeff${windows}`)],
    ["UTF-16LE", Buffer.from(`\ufeff${windows}`, "utf16le")],
    ["UTF-16BE", Buffer.from(`\ufeff${windows}`, "utf16le").swap16()]
  ])("reads %s like a clean file", (_, bytes) => {
    expect(unchanged(bytes)).toEqual(serverList(2))
  })

  it.each([
    ["UTF-16LE", Buffer.from(windows, "utf16le")],
    ["UTF-16BE", Buffer.from(windows, "utf16le").swap16()]
  ])("refuses %s without a byte-order mark, and says how to save it", (_, bytes) => {
    expect(refused(bytes)).toEqual({ said: expect.stringContaining("with a byte-order mark"), pending: false })
  })

  it.each([
    [serverList(2), '"1.0"', '"2.0"', /^\$\.version: version "2.0" is not supported/],
    [serverList(2), '"version"', '"verison"', /^\$\.verison: .* misspelling of "version"/],
    [serverList(2), '"device"', '"devices"', /^\$\.server_list\[0\]\.devices: .* misspelling of "device"/],
    [serverList(2), '"device_id": "1",', "", /^\$\.server_list\[0\]\.device\[1\]: the key "device_id" is missing/],
    [serverList(2), '"rank_id": "1"', '"rank_id": "one"', /device\[1\]\.rank_id: it must be a whole number.*"one"/],
    [serverList(2), '"rank_id": "1"', '"rank_id": "0"', /device\[1\]\.rank_id: duplicate rank 0, first .*device\[0\]/],
    [serverList(2), '"rank_id": "1"', '"rank_id": "7"', /device\[1\]\.rank_id: .*gap.*rank 1 is missing/],
    [serverList(2), '"device_id": "1"', '"device_id": "0"', /device_id: duplicate device id 0/],
    [serverList(2), "::2", "::1", /device_ip: duplicate device address/],
    [serverList(2), '"server_count": "1"', '"server_count": "3"', /^\$\.server_count: it says 3, .* is 1/],
    [serverList(2), '"server_count": "1"', '"server_count": []', /^\$\.server_count: it must be a whole number/],
    [serverList(2), '"completed"', '"done"', /^\$\.status: it must be "completed"/],
    [serverList(2), '"completed",', '"completed",,', /^\$: the file is not valid JSON on line 3/],
    [serverList(1, 1), "server-1", "server-0", /^\$\.server_list\[1\]\.server_id: duplicate server "server-0"/],
    [serverList(1, 1), "2001:db8:1::1", "192.0.2.1", /cannot mix IPv4 and IPv6/],
    [serverList(0), "", "", /^\$\.server_list\[0\]\.device: the list is empty/],
    [superPods(1, 1), '"server-1"', '"server-9"', /^\$\.super_pod_list.*"server-1" is not in server_list/],
    [superPods(2), '"1001"', '"1000"', /duplicate super device id/],
    [lab(2), '"device_num": "2"', '"device_num": "8"', /^\$\.group_list\[0\]\.device_num: it says 8/],
    [cloud(1, 1), "server-1", "server-0", /duplicate device id 0/],
    [[], "", "", /a rank table is a JSON object/]
  ])("gives the path and the cause of fault %#", (table, from, to, expected) => {
    expect(refused(text(table).replace(from, to))).toEqual({ said: expect.stringMatching(expected), pending: false })
  })

  it("only warns of an address that is not an IP, even when it repeats", () => {
    const { warnings } = Either.getOrThrow(read(text(serverList(3)).replace(/2001:[^"]+/g, "192.*.*.*")))
    expect(warnings).toEqual([
      expect.stringMatching(/device\[0\]\.device_ip: "192.*" is not an IP address \(and 2 more\)/)
    ])
  })

  it("takes an initializing table, and every prefix of a whole one, for unfinished", () => {
    const whole = text({ ...serverList(1), extra: [true, null, -1.5e3, "a\\b\u0001"] })
    const prefixes = Array.from(whole, (_, length) => whole.slice(0, length))
    expect(['{"status":"initializing"}', ...prefixes].filter((part) => !refused(part).pending)).toEqual([])
  })

  it("reads 16,384 devices, and refuses files past the limits", () => {
    expect(Either.getOrThrow(read(text(superPods(...Array(1024).fill(16))))).size).toBe(16_384)
    expect(refused("[".repeat(100_000)).said).toMatch(/nested more than 64 levels/)
    const huge = save("")
    truncateSync(huge, limits.bytes + 1)
    expect(Either.getOrThrow(Either.flip(survey({ rankTable: huge }))).error.reason).toMatch(/limit of 64 MiB/)
  })
})

describe("fault files", () => {
  const reset = [
    { RankId: 2, Status: "unrecovered" },
    { RankId: 3, Status: "recovered" },
    { RankId: -1, Status: "unrecovered" }
  ]
  it.each([
    [{ FaultRankIds: ["8", 9], CreatTime: 1 }, [8, 9]],
    [{ FaultRankIds: null }, []],
    [{ status: "initializing" }, []],
    [{ RankList: reset, RetryTime: 1 }, [2]]
  ])("reads %j", (json, ranks) => {
    expect(faultyRanks(json)).toEqual(Either.right(ranks))
  })

  it("takes a missing or empty file for no faults, but not one of another shape", () => {
    expect([readFaults(join(workspace(), "none")), readFaults(save("\n"))]).toEqual([
      Either.right([]),
      Either.right([])
    ])
    expect(Either.getOrThrow(Either.flip(faultyRanks({ FaultRanks: ["1"] }))).reason).toMatch(
      /this one has: FaultRanks/
    )
  })
})
