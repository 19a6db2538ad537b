import { existsSync, readdirSync, readFileSync, readlinkSync } from "node:fs"
import { join } from "node:path"
import { setTimeout as sleep } from "node:timers/promises"
import { fileURLToPath } from "node:url"
import { Effect, Random } from "effect"
import { endAll, type Job, regroup } from "../../bench/support/process.js"
import { signal } from "../../src/layers/platform/signals.js"
import { freePort } from "../../src/layers/rendezvous/network/freePort.js"

const script = fileURLToPath(new URL("train.py", import.meta.url))

export type Victim = "rank" | "starting rank" | "node" | "supervisors"

export interface Tally {
  /** The steps that each kill lost. */
  readonly lost: Record<Victim, Array<number>>
  readonly steps: number
  readonly faults: ReadonlyArray<string>
}

const lines = (file: string) => (existsSync(file) ? readFileSync(file, "utf8").split("\n").slice(0, -1) : [])

const ledgerOf = (file: string) =>
  lines(file).map((line) => {
    const [attempt, rank, step, digest] = line.split(" ")
    return { attempt: Number(attempt), rank: Number(rank), step: Number(step), digest }
  })

const listens = (port: number) =>
  ["tcp", "tcp6"].some((file) =>
    new RegExp(`:${port.toString(16).padStart(4, "0")} \\S+ 0A `, "i").test(readFileSync(`/proc/net/${file}`, "utf8"))
  )

const memfdsOf = (pid: number) =>
  readdirSync(`/proc/${pid}/fd`).filter((fd) => {
    try {
      return readlinkSync(`/proc/${pid}/fd/${fd}`).includes("regroup-snapshot")
    } catch {
      return false
    }
  }).length

/**
 * Trains DDP on three ranks of two nodes, and kills the victims one after another, each at a seeded moment. The weights
 * before every step of every attempt must then be those of an undisturbed run.
 */
export const killTraining = async (cwd: string, victims: ReadonlyArray<Victim>, seed: number): Promise<Tally> => {
  const random = Random.make(seed)
  const below = (limit: number) => Effect.runSync(random.nextIntBetween(0, limit))
  const port = await Effect.runPromise(Effect.scoped(freePort))
  // A lone rank would get more threads, which round differently.
  const env = { XDG_CONFIG_HOME: join(cwd, "config"), OMP_NUM_THREADS: "1" }
  const common = [
    "--nnodes=2",
    "--rdzv-backend=c10d",
    `--rdzv-endpoint=127.0.0.1:${port}`,
    "--run-dir=run",
    "--warm=on"
  ]
  const policy = ["--max-restarts=-1", "--restart-backoff=off", "--snapshot-overhead=100%", "--persist-every=1s"]
  const program = [script, "--width=512", "--pause=0.01", "--fused"]
  const agent = (ranks: number) =>
    regroup(
      [
        ...common,
        ...policy,
        "--keep-checkpoints=2",
        `--nproc-per-node=${ranks}`,
        ...program,
        "--steps=100000000",
        "--ledger=ledger"
      ],
      { cwd, env }
    )
  const events = (tag: string) =>
    readdirSync(join(cwd, "run/events")).flatMap((file) =>
      lines(join(cwd, "run/events", file)).flatMap((line) =>
        line.includes(`"${tag}"`) && line.endsWith("}") ? JSON.parse(line) : []
      )
    )

  const faults: Array<string> = []
  const struck: Array<{ victim: Victim; attempt: number }> = []
  let host: Job | undefined
  let other: Job | undefined
  let hostRanks = 2
  let attempt = -1
  const retire = (job: Job | undefined) => {
    // A node can die before the first snapshot has been copied from it, or while its part goes to disk. That shows in
    // the steps lost.
    const isDue = (line: string) => /the nodes that are left|not saved to disk: the node at/.test(line)
    const lines = job?.output().match(/^regroup: (warning|the job failed).*/gm) ?? []
    faults.push(...lines.filter((line) => !isDue(line)))
    if (job !== undefined) signal(job.pid, "SIGKILL")
    return job?.end()
  }

  try {
    for (const victim of [...victims, undefined]) {
      if (host === undefined) {
        host = agent(hostRanks)
        // The first to listen hosts the store.
        await host.until(() => listens(port))
      }
      other ??= agent(3 - hostRanks)
      const isEarly = victim === "starting rank"
      const next = await host.until(() => {
        const seen = isEarly ? events("RankStarted") : ledgerOf(join(cwd, "ledger")).slice(-30)
        const newest = Math.max(...seen.map((each) => each.attempt))
        return (
          newest > attempt &&
          new Set(seen.filter((it) => it.attempt === newest).map((it) => it.rank)).size === 3 && { newest }
        )
      })
      attempt = next.newest
      if (victim === undefined) break
      const losesMemory = victim === "node" || victim === "supervisors"
      // Before this, the job would rightly warn that it began again at step 0.
      if (losesMemory) await host.until(() => events("CheckpointCommitted").some(({ step }) => step > 0))
      await sleep(below(isEarly ? 300 : 400))
      // Each of a node's ranks has two parts, in up to four snapshots.
      for (const { pid } of [host, other]) if (memfdsOf(pid) > 20) faults.push(`${memfdsOf(pid)} buffers are held`)
      struck.push({ victim, attempt })
      if (losesMemory) {
        await Promise.all([retire(other), victim === "supervisors" && retire(host)])
        other = undefined
        if (victim === "supervisors") [host, hostRanks] = [undefined, 3 - hostRanks]
      } else {
        const target = below(3)
        const started = await host.until(() =>
          events("RankStarted").find((it) => it.attempt === attempt && it.rank === target)
        )
        signal(started.pid, "SIGKILL")
      }
    }
    await Promise.all([retire(other), retire(host)])

    const ledger = ledgerOf(join(cwd, "ledger"))
    const steps = ledger.reduce((most, { step }) => Math.max(most, step), 0) + 1
    const undisturbed = ["--nproc-per-node=3", ...program, "--pause=0", `--steps=${steps}`, "--ledger=expected"]
    await regroup(undisturbed, { cwd, env }).succeeded()
    const expected = new Map(ledgerOf(join(cwd, "expected")).map(({ digest, step }) => [step, digest]))
    const wrong = ledger.find(({ digest, step }) => digest !== expected.get(step))
    if (wrong !== undefined) faults.push(`the weights differ from here on: ${JSON.stringify(wrong)}`)

    const spans = new Map<number, { from: number; reached: number }>()
    const seen = new Set<string>()
    for (const { attempt, rank, step } of ledger) {
      const span = spans.get(attempt) ?? { from: step, reached: step }
      if (!seen.has(`${attempt} ${rank}`) && step !== span.from) faults.push(`attempt ${attempt} began at two steps`)
      seen.add(`${attempt} ${rank}`)
      spans.set(attempt, { ...span, reached: Math.max(span.reached, step) })
    }
    const lost: Tally["lost"] = { rank: [], "starting rank": [], node: [], supervisors: [] }
    for (const { attempt, victim } of struck) {
      const [, after] = [...spans].find(([later]) => later > attempt) ?? []
      lost[victim].push(Math.max(0, (spans.get(attempt)?.reached ?? 0) - (after?.from ?? 0)))
    }
    return { lost, steps, faults }
  } finally {
    await endAll()
  }
}
