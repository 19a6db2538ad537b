import { join } from "node:path"
import { setTimeout as sleep } from "node:timers/promises"
import { type Namespace, namespaces } from "../test/support/namespaces.js"
import { frameworksPython } from "../test/support/tools.js"
import type { Benchmark, Row } from "./support/benchmark.js"
import { bin, endAll, type Job, start, torchrunEnvironment, worker } from "./support/process.js"

const nodeTimeout = 3

/** An attempt that lasts under 5 seconds is followed by a pause, and a template needs time to import. */
const calm = 5200

const env = { PYTHON_EXEC: frameworksPython, REGROUP_TOKEN: "benchmark" }

interface Node {
  readonly host: Namespace
  readonly job: Job
}

const launch = (host: Namespace, argv: ReadonlyArray<string>, cwd: string, more = {}): Node => {
  const job = start(...host.inside(...argv), { cwd, env: { ...env, ...more } })
  return { host, job }
}

const steps = (output: string) => [...output.matchAll(/stepped (\{.*\})\n/g)].map((match) => JSON.parse(match[1] ?? ""))

/** Milliseconds from `since` until each of the nodes has made the first step of an attempt. */
const trainingAgain = async (nodes: ReadonlyArray<Node>, since: number) => {
  const first = ({ job }: Node) => job.until((output) => steps(output).find(({ step }) => step > since))
  return Math.max(...(await Promise.all(nodes.map(first))).map(({ step }) => step)) - since
}

const after = (fault: () => void, survivors: ReadonlyArray<Node>) => {
  const since = Date.now()
  fault()
  return trainingAgain(survivors, since)
}

const rankOf = ({ job }: Node): number => steps(job.output()).at(-1)?.rank

export default {
  title: `3 nodes of one DDP rank, from a fault to the next step (--node-timeout ${nodeTimeout})`,
  runs: 1,
  run: async ({ runs, folder }) => {
    if (process.getuid?.() !== 0) throw new Error("This benchmark makes network namespaces, so it needs root.")
    const samples = new Map<string, Array<number>>()
    const note = (label: string, millis: number) => void samples.set(label, [...(samples.get(label) ?? []), millis])
    const common = ["--nnodes=2:3", "--max-restarts=100", "--rdzv-id=bench"]

    /** Each job gets new hosts. `etcd` is a fourth, which runs no node. */
    const withHosts = async (play: (hosts: [Namespace, Namespace, Namespace, Namespace]) => Promise<void>) => {
      const cleanUps: Array<() => void> = []
      const onEnd = (cleanUp: () => void) => void cleanUps.push(cleanUp)
      try {
        await play(namespaces(["a", "b", "c", "etcd"], { folder, onEnd }) as Parameters<typeof play>[0])
      } finally {
        for (const cleanUp of cleanUps) cleanUp()
        await endAll()
      }
    }

    const withTorchrun = (play: (nodes: [Node, Node, Node], add: (host: Namespace) => Node) => Promise<void>) =>
      withHosts(async ([a, b, c]) => {
        const tuned = [
          "--rdzv-backend=c10d",
          "--rdzv-endpoint=a",
          "--rdzv-conf=last_call_timeout=1,keep_alive_interval=1"
        ]
        const add = (host: Namespace) =>
          launch(
            host,
            [frameworksPython, "-m", "torch.distributed.run", ...common, ...tuned, worker("ddp_tqdm.py")],
            folder,
            torchrunEnvironment
          )
        const nodes: [Node, Node, Node] = [add(a), add(b), add(c)]
        // Two nodes may start without the third, and then again with it.
        await trainingAgain(nodes, 0)
        await sleep(500)
        await play(nodes, add)
      })

    // Where torchrun has not been seen to recover, it gets twice its time after a kill. Its own limit is 30 minutes.
    const patience = () => 2 * Math.max(...(samples.get("torchrun killed") ?? []))
    /** A job that ends, or is still stopped when patience runs out, has no time. */
    const bounded = (recovery: Promise<number>) =>
      Promise.race([recovery.catch(() => Number.POSITIVE_INFINITY), sleep(patience(), Number.POSITIVE_INFINITY)])

    const withRegroup = (store: "hosted" | "etcd", run: number) =>
      withHosts(async ([a, b, c, etcd]) => {
        const url = `http://${etcd.address}:2379`
        const urls = [`--listen-client-urls=${url}`, `--advertise-client-urls=${url}`]
        if (store === "etcd") start(...etcd.inside("etcd", `--data-dir=${join(folder, `etcd${run}`)}`, ...urls))
        const meeting =
          store === "etcd"
            ? ["--rdzv-backend=etcd", "--rdzv-endpoint=etcd"]
            : ["--rdzv-backend=c10d", "--rdzv-endpoint=a"]
        const flags = [...common, ...meeting, `--node-timeout=${nodeTimeout}`, "--rdzv-conf=last_call_timeout=60"]
        const add = (host: Namespace) => launch(host, [process.execPath, bin, ...flags, worker("ddp_tqdm.py")], folder)
        let nodes = [a, b, c].map(add)
        await trainingAgain(nodes, 0)

        const faults = {
          killed: (node: Node) => node.host.signal("SIGKILL"),
          frozen: (node: Node) => node.host.signal("SIGSTOP"),
          "cut off": (node: Node) => node.host.cut()
        }
        for (const [name, strike] of Object.entries(faults)) {
          await sleep(calm)
          const victim = nodes.find((node) => (store === "etcd" ? rankOf(node) === 0 : node.host === c))
          if (victim === undefined) throw new Error("no node has rank 0")
          const survivors = nodes.filter((node) => node !== victim)
          note(`${name}, ${store}`, await after(() => strike(victim), survivors))
          if (name === "cut off") return

          victim.host.signal("SIGKILL")
          const [began, seen] = [Date.now(), survivors[0]?.job.output().length]
          nodes = [...survivors, add(victim.host)]
          await survivors[0]?.job.until((output) => output.slice(seen).includes("regrouping"))
          const ready = Date.now() - began
          const training = await trainingAgain(nodes, began)
          note("join", training)
          note("join, once ready", training - ready)
        }
      })

    for (let run = 0; run < runs; run++) {
      await withTorchrun(async ([a, b, c], add) => {
        note("torchrun killed", await after(() => c.host.signal("SIGKILL"), [a, b]))
        const began = Date.now()
        const newcomer = add(c.host)
        note("torchrun join", await trainingAgain([a, b, newcomer], began))
        note("torchrun frozen", await bounded(after(() => newcomer.host.signal("SIGSTOP"), [a, b])))
      })
      await withTorchrun(async ([a, b, c]) => note("torchrun cut off", await bounded(after(c.host.cut, [a, b]))))
      await withTorchrun(async ([a, b, c]) =>
        note("torchrun first", await bounded(after(() => a.host.signal("SIGKILL"), [b, c])))
      )
      await withRegroup("hosted", run)
      await withRegroup("etcd", run)
    }

    const late = `at most ${nodeTimeout + 2} s`
    const group = (
      peer: string,
      key: string,
      ours: ReadonlyArray<[label: string, key: string, target?: string]>
    ): Array<Row> => {
      const times = (samples.get(key) ?? []).filter(Number.isFinite)
      const label = `${peer}: torchrun${times.length === 0 ? `, ended or still stopped after ${Math.round(patience() / 1000)} s` : ""}`
      return [
        { label, samples: times, unit: "ms" },
        ...ours.map(([name, key, target]) => ({
          label: `  ${name}`,
          samples: samples.get(key) ?? [],
          unit: "ms",
          ...(target && { target }),
          ...(times.length > 0 && { versus: label })
        }))
      ]
    }
    return [
      ...group("A node is killed", "torchrun killed", [
        ["Regroup, hosted store", "killed, hosted", "at most 2 s; aim for 0.5 s"]
      ]),
      ...group("The first node is killed", "torchrun first", [["Regroup, etcd", "killed, etcd", late]]),
      ...(["frozen", "cut off"] as const).flatMap((fault) =>
        group(`A node is ${fault}`, `torchrun ${fault}`, [
          ["Regroup, hosted store", `${fault}, hosted`, late],
          ["Regroup, etcd, the first node", `${fault}, etcd`, late]
        ])
      ),
      ...group("A node joins, from its start", "torchrun join", [["Regroup", "join"]]),
      {
        label: "  of which after it is ready",
        samples: samples.get("join, once ready") ?? [],
        unit: "ms",
        target: "at most 2 s"
      }
    ]
  }
} satisfies Benchmark
