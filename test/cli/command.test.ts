import { copyFileSync, existsSync, readdirSync, readFileSync } from "node:fs"
import { availableParallelism } from "node:os"
import { join } from "node:path"
import { describe, expect, it } from "vitest"
import { readResult, regroup, root, start, workspace } from "../support/job.js"
import { lacks, python } from "../support/tools.js"
import { runScript, words } from "./support.js"

it.each([
  ["--nproc-per-nod3 2 job.js", /^regroup: there is no flag --nproc-per-nod3. Did you mean --nproc-per-node\?\n$/],
  ["run missing.py", /^regroup: the script missing.py does not exist.\n$/],
  ["--run-dir job.js/run job.js", /^regroup: .*job.js\/run.*\n$/],
  ["status --jsno", /^regroup: status has no flag --jsno. Did you mean --json\?\n$/],
  ["status a b", /^regroup: status did not expect "b".\nSee regroup status --help.\n$/]
])("refuses `%s` with status 2, before anything starts", async (line, message) => {
  const cwd = workspace({ "job.js": "console.log('started')" })
  const finished = await regroup(words(line), { cwd }).finished
  expect(finished).toMatchObject({ code: 2, stdout: "", stderr: expect.stringMatching(message) })
  expect(readdirSync(cwd)).toEqual(["job.js"])
})

it("is bundled without the parts of Schema that it does not use", () => {
  const modules = readFileSync(join(root, "dist/cli/regroup.cjs"), "utf8").match(/(?<=\/\/ node_modules\/)[\w-]+/g)
  expect(modules).toContain("effect")
  expect(modules).not.toContain("fast-check")
})

it("prints its help and version", async () => {
  const output = async (line: string) => (await regroup(words(line), { cwd: root }).finished).stdout
  expect(await output("-h")).toMatch(/^ {2}status .*--nproc-per-node N .*--hang-warn TIME /ms)
  expect(await output("status --help")).toMatch(/^Usage: regroup status .*\n {2}--json {2,}\w/s)
  expect(await output("--version")).toBe(`${JSON.parse(readFileSync(join(root, "package.json"), "utf8")).version}\n`)
})

it("leaves a code cache that V8 accepts, also from a job that outlasts the change of V8's flags", async () => {
  const cwd = workspace({ "package.json": '{"type": "module"}' })
  for (const file of ["bin.js", "regroup.cjs"]) copyFileSync(join(root, "dist/cli", file), join(cwd, file))
  expect((await start(process.execPath, words("bin.js --no-python sleep 0.5"), { cwd }).finished).code).toBe(0)
  const rejected = `new vm.Script(fs.readFileSync("regroup.cjs", "utf8"), {
    cachedData: fs.readFileSync(fs.readdirSync(".").find((file) => file.endsWith(".cache")))
  }).cachedDataRejected`
  expect((await start(process.execPath, ["-p", rejected], { cwd }).finished).stdout).toContain("false")
})

describe.skipIf(lacks("python"))("a program", () => {
  const files = {
    "show.py": "import json, sys; print(json.dumps(sys.argv[1:]))",
    "show.mjs": "console.log(JSON.stringify(process.argv.slice(2)))",
    "show.ts": "const args: Array<string> = process.argv.slice(2); console.log(JSON.stringify(args))"
  }
  const args = ["--help", "--version", "--log-level", "x", "--", "--nnodes", "", "a b", "é"]
  it.each(["show.py", "run -m show", "--run-path show.py", `--no-python ${python} show.py`, "show.mjs", "show.ts"])(
    "gets its arguments untouched: %s",
    async (line) => {
      const { code, stderr, stdout } = await regroup([...words(line), ...args, "r$local_rank"], {
        cwd: workspace(files)
      }).finished
      expect({ code, stderr, args: JSON.parse(stdout) }).toEqual({ code: 0, stderr: "", args: [...args, "r0"] })
    }
  )

  it("gets one worker a CPU with `cpu`", async () => {
    const { result } = await runScript("", "--nproc-per-node cpu")
    expect(result.attempts[0].worldSize).toBe(availableParallelism())
  })
})

it.skipIf(lacks("torch"))("gives the workers the variables that torchrun gives them", async () => {
  const show = `import json, os; json.dump(dict(os.environ), open(os.sys.argv[1] + os.environ["RANK"], "w"))`
  const cwd = workspace({ "env.py": show })
  const flags = words("--nproc_per_node=2 --max_restarts=1 --role r --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0")
  const line = [...flags, ...words("--rdzv-id job --local-addr 127.0.0.1 --log-dir logs env.py")]
  expect((await start(python, ["-m", "torch.distributed.run", ...line, "theirs"], { cwd }).finished).code).toBe(0)
  expect((await regroup([...line, "ours"], { cwd }).finished).code).toBe(0)

  const [theirs, ours] = ["theirs1", "ours1"].map((file) => JSON.parse(readFileSync(join(cwd, file), "utf8")))
  // Importing torch sets variables of its own in the launcher.
  const contract = Object.entries(theirs).filter(([name]) => /RANK|WORLD|MASTER|ROLE|ELASTIC|NCCL|OMP_/.test(name))
  expect(contract.length).toBeGreaterThan(15)
  expect(ours).toMatchObject({
    ...Object.fromEntries(contract),
    MASTER_PORT: expect.stringMatching(/^\d+$/),
    TORCHELASTIC_ERROR_FILE: expect.stringMatching(/\/logs\/[^/]+\/attempt_0\/1\/error.json$/)
  })
})

describe("the run folder", () => {
  const job = async (flags: string, cwd: string, env = {}) => {
    const { code, stderr } = await regroup(words(`${flags} --no-python true`), { cwd, env }).finished
    expect(code, stderr).toBe(0)
  }

  it("is new for each job, and keeps out of git", async () => {
    const cwd = workspace()
    await job("", cwd)
    await job("", cwd)
    const name = expect.stringMatching(/^\d{8}-\d{6}-[0-9a-f]{8}$/)
    expect(readdirSync(join(cwd, ".regroup"))).toEqual([".gitignore", name, name])
  })

  it("is in the temporary folder when none can be made here", async () => {
    const [cwd, TMPDIR] = [workspace({ ".regroup": "" }), workspace()]
    await job("", cwd, { TMPDIR })
    const runs = join(TMPDIR, `regroup-runs-${process.getuid?.()}`)
    expect(existsSync(join(runs, readdirSync(runs)[0] ?? "", "result.json"))).toBe(true)
  })

  it("is the same after a requeue under Slurm, so the run resumes", async () => {
    const cwd = workspace()
    const step = { SLURM_JOB_ID: "41", SLURM_STEP_ID: "0", SLURM_STEP_NODELIST: "localhost", SLURM_NODEID: "0" }
    await job("--log-dir logs", cwd, step)
    await job("--log-dir logs", cwd, { ...step, SLURM_RESTART_COUNT: "1" })
    expect(readResult(join(cwd, "logs/slurm-41.0")).attempts).toMatchObject([{ attempt: 0 }, { attempt: 1 }])
  })
})
