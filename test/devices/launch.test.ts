import { readFileSync, writeFileSync } from "node:fs"
import { join } from "node:path"
import { describe, expect, it } from "@effect/vitest"
import { readResult, regroup, workspace } from "../support/job.js"
import { exitCodes, nodes, reservePort } from "../support/nodes.js"
import { serverList } from "./tables.js"

const table = JSON.stringify(serverList(8))

/** Says what it was given. In the first attempt of a job with `crash`, device 2 reports itself faulty and dies. */
const worker = `
echo "$TORCHELASTIC_RESTART_COUNT $RANK/$WORLD_SIZE $RANK_ID/$RANK_SIZE device $DEVICE_ID restore $RESTORE_RANKS table $(grep -c rank_id "$RANK_TABLE_FILE")"
[ "$1$TORCHELASTIC_RESTART_COUNT" = crash0 ] || exit 0
touch "up.$RANK"
[ "$DEVICE_ID" = 2 ] || exec sleep 100
until [ "$(ls up.* | wc -l)" = 8 ]; do sleep 0.05; done
echo '{"FaultRankIds":["2"],"CreatTime":1}' > fault-npus
exit 1
`
const program = ["--no-python", "sh", "worker.sh"]
const lines = (stdout: string) => stdout.trim().split("\n").sort()

describe("launching from a rank table", () => {
  it("starts 8 ranks, and resumes with 6 once a fault file appears", async () => {
    const cwd = workspace({ "hccl.json": table, "worker.sh": worker, "shards.json": "[[0,2,4,6],[1,3,5,7]]" })
    const flags = [
      "--run-dir",
      "run",
      "--max-restarts",
      "1",
      "--fault-file",
      "fault-npus",
      "--shard-groups",
      "shards.json"
    ]
    const { code, stderr, stdout } = await regroup([...flags, ...program, "crash"], {
      cwd,
      env: { RANK_TABLE_FILE: "hccl.json" }
    }).finished
    expect(code, stderr).toBe(0)
    expect(lines(stdout)).toEqual([
      ...[0, 1, 2, 3, 4, 5, 6, 7].map((device) => `0 ${device}/8 ${device}/8 device ${device} restore 0,1 table 8`),
      ...[0, 1, 3, 4, 5, 6].map((device, rank) => `1 ${rank}/6 ${rank}/6 device ${device} restore 0,1 table 6`)
    ])
    expect(stderr).toContain("running on 6 of 8 devices, without the faulty rank 2")
    expect(readResult(join(cwd, "run")).attempts).toMatchObject([
      { worldSize: 8, failure: { ranks: [2] } },
      { worldSize: 6 }
    ])
    expect(readFileSync(join(cwd, "hccl.json"), "utf8")).toBe(table)
  })

  it("waits for a table that is initializing and then half written, and finds this server by its address", async () => {
    const cwd = workspace({ "hccl.json": '{"status":"initializing"}', "worker.sh": worker })
    const two = JSON.stringify(serverList(1, 1)).replace('"server-1"', '"b","host_ip":"127.0.0.1"')
    const job = regroup(["--rank-table", "hccl.json", ...program], { cwd })
    await job.waitFor(/still initializing/)
    writeFileSync(join(cwd, "hccl.json"), two.slice(0, 50))
    await job.waitFor(/half written/)
    writeFileSync(join(cwd, "hccl.json"), two)
    expect(await job.finished).toMatchObject({ code: 0, stdout: "0 0/1 1/2 device 0 restore  table 2\n" })
  })

  it.each([
    [
      ["--rank-table", "waiting.json", "--startup-timeout", "300ms"],
      1,
      /initializing. The limit is 300 ms: see --startup-timeout/
    ],
    [["--rank-table", "hccl.json", "--replica-size", "9", "--max-restarts", "3"], 1, /9 needed, 8 available/],
    [["--rank-table", "none.json"], 2, /none.json: \$: there is no such file/],
    [["--rank-table", "hccl.json", "--server-id", "x"], 2, /no server "x".*"server-0"/],
    [["--replica-size", "2"], 2, /--replica-size needs a rank table/]
  ])("refuses %j", async (flags, code, message) => {
    const cwd = workspace({ "hccl.json": table, "waiting.json": '{"status":"initializing"}', "worker.sh": worker })
    expect(await regroup([...flags, ...program], { cwd }).finished).toMatchObject({
      code,
      stdout: "",
      stderr: expect.stringMatching(message)
    })
  })
})

describe("a rank table of several servers", () => {
  it("gives the nodes the table's ranks, and goes on without a server whose devices are all dropped", async () => {
    const meeting = ["--nnodes", "2", "--rdzv-backend", "c10d", "--rdzv-endpoint", `127.0.0.1:${await reservePort()}`]
    const devices = ["--rank-table", "hccl.json", "--fault-file", "fault-npus", "--replica-size", "2"]
    const job = nodes([...meeting, ...devices, "--max-restarts", "1"], {
      "hccl.json": JSON.stringify(serverList(2, 2))
    })
    const second = job.agent(["--server-id", "server-1", "--rdzv-conf", "is_host=1"])
    const first = job.agent(["--server-id", "server-0", "--rdzv-conf", "is_host=0"])
    await Promise.all([first.waitFor(/attempt=0 rank=1 world=4/), second.waitFor(/attempt=0 rank=3 world=4/)])
    writeFileSync(join(job.cwd, "fault-npus"), '{"FaultRankIds":["1"]}')
    job.touch("fail.0.1")
    await second.waitFor(/attempt=1 rank=1 world=2/)
    job.touch("finish")
    expect(await exitCodes([first, second])).toEqual([0, 0])
    expect(first.output()).not.toMatch(/up attempt=1/)
  })
})

describe("regroup rank-table", () => {
  const run = (cwd: string, ...args: ReadonlyArray<string>) => regroup(["rank-table", ...args], { cwd }).finished
  const ids = (text: string) =>
    JSON.parse(text)
      .server_list[0].device.map((device: { device_id: string }) => device.device_id)
      .join("")

  it("check answers in JSON, and by its exit status", async () => {
    const cwd = workspace({ "good.json": table, "bad.json": table.replace('"device"', '"deivce"') })
    const [good, bad] = [await run(cwd, "check", "good.json", "--json"), await run(cwd, "check", "--json", "bad.json")]
    expect([good.code, JSON.parse(good.stdout)]).toEqual([
      0,
      { valid: true, format: "1.0", servers: 1, devices: 8, warnings: [] }
    ])
    expect([bad.code, JSON.parse(bad.stdout)]).toMatchObject([
      2,
      { valid: false, error: { path: "$.server_list[0].deivce" } }
    ])
  })

  it("fit replaces a stale output, and never its input", async () => {
    const cwd = workspace({ "hccl.json": table, "out.json": "stale" })
    expect(
      (await run(cwd, "fit", "hccl.json", "--replica-size", "3", "--exclude-ranks", "2,5", "-o", "out.json")).code
    ).toBe(0)
    expect(ids(readFileSync(join(cwd, "out.json"), "utf8"))).toBe("013467")
    expect((await run(cwd, "fit", "hccl.json", "--replica-size", "3", "-o", "./hccl.json")).code).toBe(2)
    expect(readFileSync(join(cwd, "hccl.json"), "utf8")).toBe(table)
  })

  it.each([
    ["0,1,2,3,4", "01234"],
    ["", "01234567"],
    ["-1", "01234567"]
  ])("fit takes the replica's size from --restore-ranks %j", async (ranks, kept) => {
    expect(
      ids((await run(workspace({ "hccl.json": table }), "fit", "hccl.json", "--restore-ranks", ranks)).stdout)
    ).toBe(kept)
  })
})
