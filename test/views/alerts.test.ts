import { existsSync, readFileSync } from "node:fs"
import { createServer as createHttpServer } from "node:http"
import { createServer, type Server } from "node:net"
import { join } from "node:path"
import { createInterface } from "node:readline"
import { text } from "node:stream/consumers"
import { describe, expect, it, onTestFinished } from "vitest"
import { runScript, startScript } from "../cli/support.js"
import { startEtcd } from "../support/etcd.js"
import { bin, isAlive, readResult, regroup, root, start, until, workspace } from "../support/job.js"
import { byRank, exitCodes, nodes } from "../support/nodes.js"
import { lacks } from "../support/tools.js"

const hostile = `$(touch ran) \`touch ran\` "'; touch ran; ' <!channel> & é`

/** Commands run side by side and may outlive the job, so their lines are waited for, and put in order. */
const eventsIn = async (file: string, count: number) => {
  const read = () => (existsSync(file) ? readFileSync(file, "utf8").split("\n").slice(0, -1) : [])
  await until(
    () => `${count} events in ${read()}`,
    () => read().length >= count
  )
  const order = ["failure", "restart", "hang", "diverged", "end"]
  return read()
    .map((line) => JSON.parse(line))
    .sort((a, b) => order.indexOf(a.event) - order.indexOf(b.event))
}

const listen = async (server: Server) => {
  onTestFinished(() => void server.close())
  await new Promise<void>((resolve) => server.listen(0, "127.0.0.1", resolve))
  const address = server.address()
  return `127.0.0.1:${typeof address === "object" && address?.port}`
}

const keep = { REGROUP_ON_EVENT: "cat >> events" }

describe.skipIf(lacks("python"))("--on-event", () => {
  it("tells of a failure, a restart, a divergence and the end, with workers' text as data", async () => {
    const script = `
import os, regroup
if os.environ["REGROUP_ATTEMPT"] == "0":
    raise ValueError(os.environ["TEXT"] + "\\x07")
for step in range(5):
    regroup.report({"loss": float("nan")}, step=step)
`
    const job = await runScript(script, "--max-restarts 1", { env: { ...keep, TEXT: hostile, SLURM_JOB_ID: "47" } })
    const diverged = "the loss of rank 0 has been NaN since step 0"
    const common = { version: 1, runId: job.result.runId, runDir: job.runDir, schedulerId: "47" }
    expect(await eventsIn(join(job.cwd, "events"), 4)).toMatchObject([
      {
        ...common,
        event: "failure",
        text: expect.stringContaining(`ValueError: ${hostile}\\x07`),
        category: "user-code",
        ranks: [0],
        restarts: true
      },
      { ...common, event: "restart", attempt: 1, worldSize: 1 },
      { ...common, event: "diverged", attempt: 1, ranks: [0] },
      {
        ...common,
        event: "end",
        status: "succeeded",
        diverged,
        text: `${job.runDir}: the job succeeded, but ${diverged}`
      }
    ])
    expect(existsSync(join(job.cwd, "ran"))).toBe(false)
    expect(job.result).toMatchObject({ status: "succeeded", diverged })
    // Under Slurm a pipe leads to a file, so the line has the time.
    expect(job.verdict).toMatch(/^regroup: the job succeeded after 1 restart, but the loss .* \[[\d-]+ [\d:]+\]\n$/)
  })

  it("tells of a hang, and that the job was hung when it was stopped", async () => {
    const script = `
import os, time, regroup
regroup.barrier()
if os.environ["RANK"] == "1":
    time.sleep(1e6)
regroup.barrier()
`
    const job = startScript(script, "--nproc-per-node 2 --hang-warn 500ms", { env: keep })
    await job.waitFor(/rank 1 has not reached barrier #2/)
    job.child.kill("SIGTERM")
    const hung = expect.stringMatching(/^rank 1 has not reached barrier #2/)
    expect((await job.finished).stderr).toMatch(/stopped by SIGTERM, and was hung: rank 1 has not reached .*\n$/)
    expect(readResult(job.runDir)).toMatchObject({ status: "interrupted", hung, attempts: [{ hung }] })
    const told = () => eventsIn(join(job.cwd, "events"), 2)
    await expect
      .poll(told, { timeout: 60_000 })
      .toEqual(
        expect.arrayContaining([
          expect.objectContaining({ event: "hang", ranks: [1] }),
          expect.objectContaining({ event: "end", status: "interrupted", hung })
        ])
      )
  })
})

it("lets a job restart and end while its commands hang, and warns once of those that fail", async () => {
  const cwd = workspace({ hold: "" })
  const run = (hook: string) =>
    regroup(["--on-event", hook, "--max-restarts", "1", "--no-python", "sh", "-c", '[ "$REGROUP_ATTEMPT" = 1 ]'], {
      cwd
    }).finished
  const [slow, failing] = await Promise.all([
    run("echo $$ >> pids; while [ -e hold ]; do sleep 0.2; done"),
    run("no-such-program")
  ])
  expect([slow.code, failing.code]).toEqual([0, 0])
  const pids = await eventsIn(join(cwd, "pids"), 3)
  expect(pids.map(isAlive)).toEqual([true, true, true])
  expect(failing.stderr.match(/.*--on-event.*/g)).toEqual([expect.stringContaining("exit code 127")])
})

it.skipIf(lacks("etcd"))("runs once for a job of several nodes, whichever of them is lost or leaves", async () => {
  const { endpoint } = await startEtcd()
  const flags = ["--nnodes=1:3", "--max-restarts=2", "--node-timeout=10m", "--rdzv-conf=last_call_timeout=600"]
  const job = nodes(["--rdzv-backend=etcd", `--rdzv-endpoint=${endpoint}`, "--rdzv-id=a", ...flags])
  const agent = () => job.agent([], { env: keep })
  const [a, b, c] = await byRank([agent(), agent(), agent()], 0)
  job.touch("fail.0.1")
  await byRank([a, b, c], 1)
  const file = join(job.cwd, "events")
  await eventsIn(file, 2)
  a.child.kill("SIGKILL")
  const [leader, last] = await byRank([b, c], 2)
  leader.child.kill("SIGTERM")
  await last.up(3)
  job.touch("finish")
  expect(await exitCodes([leader, last])).toEqual([143, 0])
  const told = (await eventsIn(file, 6)).map(
    ({ attempt, error, event, status }) => `${event} ${status ?? error ?? attempt}`
  )
  expect(told.sort()).toEqual([
    "end succeeded",
    "failure NodeLostError",
    "failure WorkerExitedError",
    ...[1, 2, 3].map((attempt) => `restart ${attempt}`)
  ])
})

it("sends the documented Slack message and mail", async () => {
  const posts: Array<string> = []
  const slack = createHttpServer(async (request, response) => {
    posts.push(`${request.method} ${request.headers["content-type"]} ${JSON.parse(await text(request)).text}`)
    response.end("ok")
  })
  const mails: Array<string> = []
  const relay = createServer((socket) => {
    let mail: Array<string> | undefined
    socket.on("error", () => {}).write("220 mock\r\n")
    createInterface({ input: socket, crlfDelay: Infinity }).on("line", (line) => {
      if (mail !== undefined && line !== ".") return void mail.push(line)
      if (mail !== undefined) mails.push(mail.join("\n"))
      mail = line === "DATA" ? [] : undefined
      socket.write(mail ? "354 go on\r\n" : line === "QUIT" ? "221 bye\r\n" : "250 ok\r\n")
    })
  })
  const env = {
    SLACK_WEBHOOK_URL: `http://${await listen(slack)}/hook`,
    SMTP_URL: `smtp://${await listen(relay)}`,
    MAIL_TO: "me@example.org",
    no_proxy: "*"
  }
  const cwd = workspace()
  const page = readFileSync(join(root, "docs/alerts.md"), "utf8")
  const runWith = (heading: string) => {
    const [, line] = new RegExp(`## ${heading}\n.*?\`\`\`sh\n(.*?)\`\`\``, "s").exec(page) ?? []
    // The run folder's name is in `text`, as a worker's error is.
    const job = [process.execPath, bin, "--run-dir", `${heading} ${hostile}`, "--no-python", "true"]
    return start("sh", ["-c", `${line}exec "$@"`, "sh", ...job], { cwd, env }).finished
  }
  const ran = await Promise.all(["Slack", "Mail"].map(runWith))
  expect(ran).toMatchObject([
    { code: 0, stderr: "" },
    { code: 0, stderr: "" }
  ])
  await until("both messages", () => posts.length > 0 && mails.length > 0)
  const escaped = hostile.replace("<!channel> &", "&lt;!channel&gt; &amp;")
  expect(posts).toEqual([`POST application/json ${cwd}/Slack ${escaped}: the job succeeded`])
  expect(mails).toEqual([
    `To: me@example.org\nSubject: Regroup: end\nContent-Type: text/plain; charset=utf-8\n\n${cwd}/Mail ${hostile}: the job succeeded`
  ])
  expect(existsSync(join(cwd, "ran"))).toBe(false)
})
