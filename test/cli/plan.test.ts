import { execFileSync } from "node:child_process"
import { mkdirSync, readFileSync, writeFileSync } from "node:fs"
import { join } from "node:path"
import * as Duration from "effect/Duration"
import * as Either from "effect/Either"
import * as FastCheck from "effect/FastCheck"
import { describe, expect, it } from "vitest"
import { flagName } from "../../src/errors/settings.js"
import { regroupFlags, torchrunFlags } from "../../src/programs/cli/run/flags.js"
import { findPython } from "../../src/programs/cli/run/program.js"
import { split } from "../../src/programs/cli/run/split.js"
import { root, workspace } from "../support/job.js"
import { lacks, python } from "../support/tools.js"
import { planOf, refusalOf, words } from "./support.js"

const askTorchrun = `
import contextlib, io, json, sys
from torch.distributed.run import get_args_parser
parser = get_args_parser()
def parse(line):
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            return vars(parser.parse_args(line))
    except SystemExit:
        return None
flags = {name: [action.dest, action.nargs != 0] for action in parser._actions for name in action.option_strings}
print(json.dumps({"flags": flags, "parsed": [parse(line) for line in json.load(sys.stdin)]}))
`
const snake = (key: string) => flagName(key).slice(2).replaceAll("-", "_")

describe("torchrun's command line", () => {
  it.skipIf(lacks("torch"))("is read as torchrun's own parser reads it", () => {
    const pieces = [
      ...["--nnodes 2", "--nnode=1:3", "--nproc-per 4", "--nproc_per_node=5", "--max-r 7", "--max_restarts -1"],
      ...["--stand", "-m", "--no-python", "--run_path", "-r3", "-r 0:1", "-t=2", "-mt1", "--rdzv_id=a=b", "--role x"],
      ...["--", "train.py", "train.py", "other", "--lr 3", "--rdzv 1", "--n", "--tee", "--standalone=1"]
    ]
    const piece = FastCheck.constantFrom(...pieces)
    const lines = FastCheck.sample(FastCheck.array(piece, { maxLength: 7 }), { seed: 1, numRuns: 3000 }).map((line) =>
      words(line.join(" "))
    )
    const torchrun = JSON.parse(execFileSync(python, ["-c", askTorchrun], { input: JSON.stringify(lines) }).toString())

    expect(Object.keys(torchrun.flags).length).toBeGreaterThan(50)
    for (const [name, [dest, takesValue]] of Object.entries<[string, boolean]>(torchrun.flags)) {
      const { given, rest } = Either.getOrThrow(split(takesValue ? [name, "x", "train.py"] : [name, "train.py"]))
      expect([[...given.keys()].map(snake), rest], name).toEqual([[dest], ["train.py"]])
    }
    expect(torchrun.parsed.filter(Boolean).length).toBeGreaterThan(300)
    for (const [index, line] of lines.entries()) {
      const theirs = torchrun.parsed[index]
      const ours = Either.getOrUndefined(split(line))
      // torchrun also refuses an ambiguous prefix among the program's own arguments.
      if (theirs === null && ours?.rest.some((word) => word.startsWith("-"))) continue
      const expected = theirs ? [theirs.training_script, ...theirs.training_script_args] : []
      expect(ours?.rest ?? [], line.join(" ")).toEqual(expected)
      for (const [key, text] of theirs ? (ours?.given ?? []) : []) {
        expect(`${theirs[snake(key)]}`.replace("true", "1"), line.join(" ")).toBe(text)
      }
    }
  })

  it("hands over whatever follows the program", () => {
    const word = FastCheck.oneof(FastCheck.string(), FastCheck.constantFrom("-h", "--version", "--", "--nnodes", "run"))
    FastCheck.assert(
      FastCheck.property(FastCheck.array(word), (args) => {
        expect(planOf(["-m", "train", "--", ...args]).args).toEqual(args)
      }),
      { seed: 1 }
    )
  })

  it("resolves prefixes among torchrun's flags alone", () => {
    expect(planOf("--run -m $local_rank").flags.runPath).toBe(true)
    expect(planOf("--nproc 3 -m train").flags.nprocPerNode).toBe(3)
    expect(refusalOf("--hang 3 -m train")).toBe("there is no flag --hang. Did you mean --hang-warn?")
  })

  it("takes a flag over its variable, and that over the default", () => {
    const env = {
      PET_MAX_RESTARTS: "5",
      PET_NPROC_PER_NODE: "3",
      PET_MODULE: "1",
      REGROUP_HANG_WARN: "2m",
      PET_ROLE: ""
    }
    const { flags, program, settings } = planOf("--max-restarts 2 train", {
      ...env,
      TORCH_ELASTIC_SHUTDOWN_TIMEOUT: "4"
    })
    expect(flags).toMatchObject({ nprocPerNode: 3, role: "default" })
    expect(settings.restart).toBe(2)
    expect(program).toMatchObject({ mode: "module", target: "train" })
    expect([settings.hangWarn, settings.shutdownTimeout].map(Duration.toSeconds)).toEqual([120, 4])
  })

  it("reads lists and durations", () => {
    const { flags, settings } = planOf(
      "-r 0:1,12:3 --duplicate-stdout-filters a,,b,c --init-timeout 500ms --hang-warn off --node-timeout -1 -m train"
    )
    expect(flags).toMatchObject({ redirects: { 0: 1, 12: 3 }, duplicateStdoutFilters: ["a,b", "c"] })
    expect([settings.initTimeout, settings.hangWarn, flags.nodeTimeout].map(Duration.toMillis)).toEqual([
      500,
      Infinity,
      Infinity
    ])
  })

  it("has every flag in the manual", () => {
    const manual = readFileSync(join(root, "docs/cli.md"), "utf8")
    const names = Object.keys({ ...torchrunFlags, ...regroupFlags }).map(flagName)
    expect(names.filter((name) => !manual.includes(`\`${name}\``))).toEqual([])
  })
})

describe("the rendezvous", () => {
  const random = expect.stringMatching(/^[0-9a-f-]{36}$/)
  const free = { _tag: "OneNode", address: "127.0.0.1", port: undefined }
  it.each([
    ["", free, random],
    ["--standalone --rdzv-backend etcd --master-port 5 --local-addr me", { ...free, address: "me" }, random],
    ["--master-port 1234 --master-addr a", { _tag: "OneNode", address: "a", port: 1234 }, "none"],
    ["--rdzv-endpoint [::1]:99 --master-port 5 --rdzv-id j", { _tag: "OneNode", address: "::1", port: 99 }, "j"],
    ["--rdzv-backend c10d --rdzv-endpoint localhost:29400", free, "none"],
    ["--nnodes 2 --node-rank 1 --master-addr a", { _tag: "Hosted", host: "a", port: 29500, nodeRank: 1 }, "none"],
    ["--nnodes 1:2 --rdzv-backend c10d --rdzv-endpoint a", { _tag: "Hosted", host: "a", port: 29400 }, "none"],
    [
      "--rdzv-backend etcd-v2 --rdzv-endpoint a,https://b:1",
      {
        _tag: "Etcd",
        endpoints: [
          { host: "a", port: 2379 },
          { host: "b", port: 1, scheme: "https" }
        ]
      },
      "none"
    ]
  ])("of `%s`", (line, topology, runId) => {
    const plan = planOf(`${line} -m train`)
    expect([plan.topology, plan.runId]).toEqual([topology, runId])
  })

  it("takes torchrun's limit for joining, and warns of a key that it does not know", () => {
    const line = "--nnodes 2 --rdzv-conf join_timeout=7,read_timeout=1,last_cal_timeout=1 -m train"
    expect(Duration.toSeconds(planOf(line).settings.startupTimeout)).toBe(7)
    expect(Duration.toSeconds(planOf(`--startup-timeout 9 ${line}`).settings.startupTimeout)).toBe(9)
    expect(planOf(line).warnings).toEqual([expect.stringMatching(/last_cal_timeout.*Did you mean last_call_timeout/)])
  })
})

it("finds PYTHON_EXEC, else the environment activated last, else the first on PATH", () => {
  const folder = workspace()
  const [venv, conda, system] = ["venv", "conda", "system"].map((name) => {
    mkdirSync(join(folder, name, "bin"), { recursive: true })
    writeFileSync(join(folder, name, "bin/python"), "", { mode: 0o755 })
    return join(folder, name)
  })
  const found = (env: Record<string, string>) => Either.getOrThrow(findPython({ PATH: `${system}/bin`, ...env }))
  const both = { VIRTUAL_ENV: venv, CONDA_PREFIX: conda }
  expect(found({})).toBe(`${system}/bin/python`)
  expect(found(both)).toBe(`${venv}/bin/python`)
  expect(found({ ...both, PATH: `${conda}/bin:${venv}/bin` })).toBe(`${conda}/bin/python`)
  expect(found({ ...both, PYTHON_EXEC: "python" })).toBe(`${system}/bin/python`)
})

describe("bad input", () => {
  it.each([
    ["--max-restrats 3 -m train", "there is no flag --max-restrats. Did you mean --max-restarts?"],
    ["--nproc_per_nod3=2 -m train", "Did you mean --nproc-per-node?"],
    ["-max-restarts 3 train", "Did you mean --max-restarts?"],
    ["--rdzv a -m train", "--rdzv could be --rdzv-backend or"],
    ["--nnodes", "--nnodes needs a value"],
    ["--nnodes 2", "no program was given"],
    [
      "--nproc-per-node 0 -m train",
      '--nproc-per-node must be a whole number from 1 to 4096, or one of auto, cpu, gpu, xpu, npu, not "0".'
    ],
    ["--nproc-per-node 1000000000 -m train", "from 1 to 4096"],
    ["--nnodes 3:2 -m train", "MIN <= MAX"],
    ["--max-restarts -2 -m train", "-1 for no limit"],
    ["--hang-warn soon -m train", "--hang-warn must be a duration"],
    ["--collective-timeout -5 -m train", "--collective-timeout must be a duration"],
    ["--run-dir= -m train", '--run-dir must be some text, not "".'],
    ["--server-id a -m train", "--server-id needs a rank table"],
    ["--tee 4 -m train", "--tee must be 0 (none)"],
    ["--signals-to-handle SIGKILL -m train", "signals that can be handled"],
    ["--rdzv-conf timeout -m train", "key1=value1"],
    ["--rdzv-conf timeout=never -m train", "timeout in --rdzv-conf must be a duration"],
    ["--rdzv-endpoint host -m train", "needs a port"],
    ["--nnodes 2 --node-rank 2 -m train", "--node-rank must be below --nnodes"],
    ["--nnodes 2 --master-port 0 -m train", "port 0"],
    ["--standalone --nnodes 2 -m train", "--standalone is for one node"],
    ["--rdzv-backend c1od -m train", "Did you mean c10d?"],
    ["--rdzv-backend zookeeper -m train", "Python plug-ins"],
    ["--logs-specs mine -m train", "--logs-specs mine names a Python plug-in"],
    ["--event-log-handler mine -m train", "--event-log-handler mine names a Python plug-in"],
    ["-m --no-python train", "cannot be used together"],
    ["missing.py", "the script missing.py does not exist."],
    ["missing.ts", "the script missing.ts does not exist."],
    ["docs", "docs is a folder, not a script."],
    ["stauts", "Did you mean regroup status?"],
    ["sh", "add --no-python"],
    ["--no-python ./package.json", "is not an executable file"],
    ["--no-python no-such-command", "is not on PATH"]
  ])("%s", (line, cause) => {
    expect(refusalOf(line)).toContain(cause)
    expect(refusalOf(line).split("\n").length).toBeLessThanOrEqual(2)
  })

  it("names the variable that it came from", () => {
    expect(refusalOf("-m train", { PET_STANDALONE: "maybe" })).toBe('PET_STANDALONE must be 1 or 0, not "maybe".')
    expect(refusalOf("-m train", { PYTHON_EXEC: "/no/python" })).toBe(
      "PYTHON_EXEC names /no/python, which does not exist."
    )
    expect(refusalOf("-m train", { PYTHON_EXEC: "", PATH: "/no" })).toContain("no Python was found")
  })
})
