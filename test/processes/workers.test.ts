import { chmodSync, mkdirSync, readdirSync, readFileSync, writeFileSync } from "node:fs"
import { dirname, join } from "node:path"
import { describe, expect, it } from "@effect/vitest"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Fiber from "effect/Fiber"
import { outOfMemoryKills } from "../../src/layers/platform/cgroup.js"
import { type Cpu, cpusFor } from "../../src/layers/worker-group/spec/numa.js"
import { eventually } from "../journal/support.js"
import { isAlive, until, workspace } from "../support/job.js"
import { lacks, python } from "../support/tools.js"
import { attemptOf, blaming, rawWorker, startGroup } from "./group.js"

const script = (cwd: string, mode: "script" | "module" | "run-path" = "script", target = "main.py") =>
  ({ program: { _tag: "Python", interpreter: python, mode, target }, cwd, redirects: 3 }) as const

describe.skipIf(lacks("python"))("starting ranks", () => {
  it.scopedLive("gives them torchrun's environment, the macro and their placement", () =>
    Effect.gen(function* () {
      const cwd = workspace({
        "main.py": "import json, os, sys, regroup\nprint(json.dumps([sys.argv, dict(os.environ)]))"
      })
      const nodes = [
        { host: "a", firstRank: 0, size: 3 },
        { host: "b", firstRank: 3, size: 2 }
      ]
      const group = yield* startGroup(
        {
          ...script(cwd),
          // biome-ignore lint/suspicious/noTemplateCurlyInString: torchrun's macro
          args: ["${local_rank}", "$local_rank.$$", "$local_ranks", "$constructor"],
          rankMacro: true,
          runDir: cwd,
          role: "trainer",
          maxRestarts: 4,
          virtualLocalRank: true,
          env: { CUDA_VISIBLE_DEVICES: "6, 7" }
        },
        { ...attemptOf(5, 9), restarts: 2, nodes, nodeRank: 1, ranks: [3, 4] },
        [{}, { DEVICE_ID: "5" }]
      )
      yield* Effect.repeatN(group.next("Exited"), 1)
      const [argv, env] = yield* eventually(() => JSON.parse(readFileSync(join(cwd, "attempt_9/4/stdout.log"), "utf8")))
      expect(argv).toEqual(["main.py", "1", "1.$", "$local_ranks", "$constructor"])
      expect(env).toMatchObject({
        RANK: "4",
        WORLD_SIZE: "5",
        LOCAL_RANK: "0",
        CUDA_VISIBLE_DEVICES: "7",
        LOCAL_WORLD_SIZE: "2",
        GROUP_RANK: "1",
        GROUP_WORLD_SIZE: "2",
        ROLE_NAME: "trainer",
        ROLE_RANK: "4",
        ROLE_WORLD_SIZE: "5",
        MASTER_ADDR: "127.0.0.1",
        MASTER_PORT: "1234",
        TORCHELASTIC_RUN_ID: "test",
        TORCHELASTIC_RESTART_COUNT: "2",
        TORCHELASTIC_MAX_RESTARTS: "4",
        TORCHELASTIC_USE_AGENT_STORE: "False",
        TORCHELASTIC_ERROR_FILE: join(cwd, "attempt_9/4/error.json"),
        TORCH_NCCL_ASYNC_ERROR_HANDLING: "1",
        OMP_NUM_THREADS: process.env.OMP_NUM_THREADS ?? "1",
        REGROUP_ATTEMPT: "9",
        DEVICE_ID: "5"
      })
    })
  )

  it.scopedLive("runs modules, paths, wrapped scripts and TypeScript, and keeps no file unasked", () =>
    Effect.gen(function* () {
      const files = {
        "main.py": "import regroup, sys\nprint(__name__, sys.argv[1])",
        "wrap.sh": `#!/bin/sh\n"${python}" main.py "$1" > /dev/stderr\n`,
        "main.mts": 'const name: string = "__main__"\nconsole.log(name, process.argv[2])'
      }
      const cwd = workspace(files)
      chmodSync(join(cwd, "wrap.sh"), 0o755)
      for (const program of [
        script(cwd, "module", "main").program,
        script(cwd, "run-path").program,
        { _tag: "Executable", command: "./wrap.sh" } as const,
        { _tag: "Node", file: "main.mts" } as const
      ]) {
        const group = yield* startGroup({ program, cwd, args: ["-x"], redirects: 3 })
        expect(yield* group.next("Exited")).toMatchObject({ code: 0, lastOutput: "__main__ -x" })
      }
      expect(
        readdirSync(cwd)
          .filter((name) => name !== "__pycache__")
          .sort()
      ).toEqual(Object.keys(files).sort())
    })
  )

  it.scopedLive("says why one could not be started", () =>
    Effect.gen(function* () {
      const cwd = workspace({ plain: "" })
      const reason = (command: string, folder = cwd) =>
        Effect.flip(startGroup({ program: { _tag: "Executable", command }, cwd: folder }))
      expect((yield* reason("./absent")).message).toMatch(/^rank 0 could not be started: \.\/absent.* was not found/)
      expect((yield* reason("./plain")).message).toContain("./plain is not executable")
      expect((yield* reason("sh", join(cwd, "absent"))).message).toContain("working folder")
    })
  )
})

describe.skipIf(lacks("python"))("a rank's remains", () => {
  it.scopedLive.each(["", "import faulthandler; faulthandler.enable()"])("hold a segfault's stack (%s)", (first) =>
    Effect.gen(function* () {
      const cwd = workspace({ "main.py": `${first}\nimport os\ndef doomed(): os.kill(os.getpid(), 11)\ndoomed()` })
      const group = yield* startGroup({ ...script(cwd), runDir: cwd })
      expect(yield* group.next("Exited")).toMatchObject({ signal: "SIGSEGV", stack: expect.stringContaining("doomed") })
      yield* eventually(() => expect(readFileSync(join(cwd, "attempt_0/0/stack.txt"), "utf8")).toContain("doomed"))
    })
  )

  it.scopedLive("hold its error file, unless that is invalid", () =>
    Effect.gen(function* () {
      const code = `
full = {"message": {"message": "ValueError: no", "extraInfo": {"py_callstack": "Traceback", "timestamp": "1"}}}
open(os.environ["TORCHELASTIC_ERROR_FILE"], "w").write([json.dumps(full), '{"message": "plain"}', "{"][RANK])
sys.exit(1)`
      const group = yield* startGroup(rawWorker(code), attemptOf(3))
      yield* Effect.repeatN(group.next("Exited"), 2)
      const exits = group.seen.filter((event) => event._tag === "Exited").sort((a, b) => a.rank - b.rank)
      expect(exits.map(({ recorded }) => recorded)).toEqual([
        { summary: "ValueError: no", traceback: "Traceback" },
        { summary: "plain", traceback: "" },
        undefined
      ])
    })
  )

  it.each([
    [2, "4:cpu,memory:/job\n0::/\n", "memory/job/memory.oom_control", "oom_kill_disable 0\noom_kill 2\n"],
    [3, "4:memory:/docker/abc\n", "memory/memory.oom_control", "oom_kill 3\n"],
    [4, "0::/job/step\n", "job/memory.events", "oom 9\noom_kill 4\n"],
    [undefined, "0::/job\n", "other/memory.events", "oom_kill 5\n"]
  ])("count %s out-of-memory kills in the cgroup", (count, groups, file, text) => {
    const root = workspace()
    for (const [path, content] of Object.entries({ "proc/self/cgroup": groups, [`sys/fs/cgroup/${file}`]: text })) {
      mkdirSync(dirname(join(root, path)), { recursive: true })
      writeFileSync(join(root, path), content)
    }
    expect(outOfMemoryKills(root)).toBe(count)
  })
})

describe.skipIf(lacks("python"))("stopping ranks", () => {
  const long = Duration.minutes(10)

  it.scopedLive("sends Teardown before the signal, and wakes a stopped rank to take it", () =>
    Effect.gen(function* () {
      const code = `
def on_term(*_):
    print(json.loads(link.recv(4096, socket.MSG_DONTWAIT))["_tag"])
    os._exit(7)
signal.signal(signal.SIGTERM, on_term)
link = connect()
os.kill(os.getpid(), signal.SIGSTOP)
time.sleep(1000)`
      const group = yield* startGroup(rawWorker(code))
      const started = yield* group.next("Started")
      const stat = () => readFileSync(`/proc/${started._tag === "Started" && started.pid}/stat`, "utf8")
      yield* group.next("Hello")
      yield* Effect.promise(() => until("the rank to stop", () => stat().includes(") T ")))
      yield* group.stop(blaming(0, []), long)
      expect(yield* group.next("Exited")).toMatchObject({ code: 7, lastOutput: "Teardown" })
    })
  )

  it.scopedLive("lets a culprit finish its exit handlers, but waits for no casualty", () =>
    Effect.gen(function* () {
      const code = `
link = connect()
link.sendall(frame("Raised", pid=os.getpid(), summary="", traceback=""))
link.recv(1)
time.sleep(1000 if RANK else 2.1)
os._exit(1)`
      const group = yield* startGroup(rawWorker(code), attemptOf(3))
      yield* Effect.repeatN(group.next("Raised"), 2)
      yield* group.stop(blaming(0, [1]), Duration.seconds(8))
      yield* Effect.repeatN(group.next("Exited"), 2)
      const exits = group.seen.filter((event) => event._tag === "Exited")
      expect(exits.find(({ rank }) => rank === 0)).toMatchObject({ code: 1 })
      expect(exits.filter(({ rank }) => rank > 0)).toMatchObject([
        { rank: 1, signal: "SIGTERM" },
        { rank: 2, signal: "SIGTERM" }
      ])
    })
  )

  it.scopedLive("waits for a wrapped process to clean up, and ends what that leaves behind", () =>
    Effect.gen(function* () {
      const cwd = workspace()
      const code = `
if os.fork(): time.sleep(1000)
def on_term(*_):
    os.system("sleep 0.3 && touch saved; sleep 1000 & echo $! > left")
    os._exit(0)
signal.signal(signal.SIGTERM, on_term)
link = connect()
time.sleep(1000)`
      const group = yield* startGroup({ ...rawWorker(code), cwd })
      yield* group.next("Hello")
      yield* group.stop(blaming(0, []), long)
      expect(readdirSync(cwd).sort()).toEqual(["left", "saved"])
      expect(isAlive(Number(readFileSync(join(cwd, "left"), "utf8")))).toBe(false)
    })
  )

  it.live("kills a rank that ignores the signal when its scope is interrupted", () =>
    Effect.gen(function* () {
      const code = "signal.signal(signal.SIGTERM, signal.SIG_IGN)\nlink = connect()\ntime.sleep(1000)"
      let pid: number | undefined
      const job = yield* Effect.gen(function* () {
        const group = yield* startGroup({ ...rawWorker(code), grace: "50 millis" })
        const hello = yield* group.next("Hello")
        if (hello._tag === "Said" && hello.message._tag === "Hello") pid = hello.message.pid
        yield* Effect.never
      }).pipe(Effect.scoped, Effect.fork)
      const rank = yield* Effect.promise(() => until("the rank", () => pid))
      yield* Fiber.interrupt(job)
      expect(isAlive(rank)).toBe(false)
    })
  )
})

describe.skipIf(lacks("python"))("NUMA binding", () => {
  // Two sockets of two nodes; a node has three cores, two of which share a cache; CPUs n and n + 12 share a core.
  const cpus = Array.from({ length: 24 }, (_, id): Cpu => {
    const core = id % 12
    const node = Math.floor(core / 3)
    return { id, node, socket: `${node >> 1}`, core: `${core}`, cache: `${node} ${core % 3 === 0}` }
  })

  it.each([
    ["node", [3, 4, 5, 15, 16, 17], [3, 4, 5, 15, 16, 17]],
    ["socket", [0, 1, 2, 3, 4, 5, 12, 13, 14, 15, 16, 17], [0, 1, 2, 3, 4, 5, 12, 13, 14, 15, 16, 17]],
    ["exclusive", [3, 4, 15, 16], [5, 17]],
    ["core-complex", [4, 5, 16, 17], [3, 15]]
  ] as const)("%s shares a node between two GPUs", (binding, first, second) => {
    expect([1, 2].map((gpu) => cpusFor(binding, cpus, [3, 1, 1], gpu))).toEqual([first, second])
  })

  it.scopedLive("binds a rank to the CPUs near its GPU, and refuses a rank without one", () =>
    Effect.gen(function* () {
      const tools = workspace({ "nvidia-smi": "#!/bin/sh\necho '0, GPU-a, 00000000:FE:1F.7'\n" })
      chmodSync(join(tools, "nvidia-smi"), 0o755)
      const env = { PATH: `${tools}:${process.env.PATH}`, CUDA_VISIBLE_DEVICES: "GPU-a" }
      const options = { ...rawWorker("print(len(os.sched_getaffinity(0)))"), env, numaBinding: "core-complex" } as const
      expect(yield* (yield* startGroup(options)).next("Exited")).toMatchObject({ code: 0 })
      expect((yield* Effect.flip(startGroup(options, attemptOf(2)))).message).toContain("a GPU for each of 2 ranks")
    })
  )
})
