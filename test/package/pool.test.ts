/** examples/pool, as a user's project that has only the built package. */
import { readdirSync, readFileSync } from "node:fs"
import { join } from "node:path"
import { expect, it } from "vitest"
import { expectToCompile } from "../support/examples.js"
import { isAlive, root, start, until } from "../support/job.js"
import { project } from "../support/project.js"

const folder = join(root, "examples/pool")
const files = Object.fromEntries(readdirSync(folder).map((name) => [name, readFileSync(join(folder, name), "utf8")]))

it("compiles", () => expectToCompile([], files))

it("loses no request while its processes are killed, frozen, added and removed", async () => {
  const args = ["--import", join(root, "node_modules/tsx/dist/loader.mjs"), "server.ts"]
  const server = start(process.execPath, args, { cwd: project(files), env: { PORT: "0" } })
  const [url] = await server.waitFor(/http:\/\/127.0.0.1:\d+/)
  const status = async () => (await fetch(`${url}/status`)).json()

  const answers = new Map<string, number>()
  let [running, answered] = [true, 0]
  const clients = Array.from({ length: 8 }, async () => {
    while (running) {
      const response = await fetch(`${url}/primes/1000000`)
      const answer = `${response.status} ${await response.text()}`
      answers.set(answer, (answers.get(answer) ?? 0) + 1)
      answered++
    }
  })
  const serveMore = () => ((from) => until(server.output, () => answered > from + 50))(answered)
  const pids = async () => (await status()).ranks.map(({ pid }) => pid)
  const seen = new Set<number>()

  for (const [rank, signal] of [
    [0, "SIGKILL"],
    [1, "SIGSTOP"],
    [0, "SIGTERM"],
    [1, "SIGKILL"]
  ] as const) {
    await serveMore()
    const before = await pids()
    process.kill(before[rank], signal)
    let after = before
    while (!after[rank] || after[rank] === before[rank]) after = await serveMore().then(pids)
    expect(after[1 - rank]).toBe(before[1 - rank])
    for (const pid of [...before, ...after]) seen.add(pid)
  }
  for (const size of [3, 1]) {
    expect((await fetch(`${url}/size/${size}`, { method: "PUT" })).status).toBe(204)
    await serveMore()
    expect(await pids()).toHaveLength(size)
  }
  running = false
  await Promise.all(clients)
  expect([...answers.keys()], server.output()).toEqual(['200 {"count":78498}'])

  const causes = (await status()).attempts.flatMap(({ failure }) =>
    failure ? [`${failure._tag} ${failure.ranks}`] : []
  )
  expect(causes).toEqual([
    "WorkerExitedError 0",
    expect.stringMatching(/TimeoutError 1$/),
    "WorkerExitedError 0",
    "WorkerExitedError 1"
  ])
  for (const path of ["primes/999999999", "primes/x"]) expect((await fetch(`${url}/${path}`)).status).toBe(400)
  server.child.kill("SIGTERM")
  await server.finished
  expect([...seen].filter(isAlive)).toEqual([])
})
