import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import * as Option from "effect/Option"
import * as Schema from "effect/Schema"
import { pythonFolder } from "../../../layers/platform/assets.js"
import { exec } from "../../../layers/platform/exec.js"
import { findPython } from "../run/program.js"
import { about, type Finding } from "./finding.js"

const [python, torch, hangs] = [about("Python"), about("PyTorch"), about("Hangs")]

const describeTorch = `
import importlib.util, json, sys
facts = None
if importlib.util.find_spec("torch"):
    import torch, torch.distributed as dist
    backends = [name for name in ("gloo", "nccl") if dist.is_available() and getattr(dist, f"is_{name}_available")()]
    facts = {"version": torch.__version__, "backends": backends, "gpus": torch.cuda.device_count()}
    try:
        sys.path.insert(0, sys.argv[1])
        import regroup
        del sys.path[0]
        from regroup import _torch
        facts["recorded"] = _torch.examine()
    except Exception as error:
        facts["unreadable"] = repr(error)
print("\\n" + json.dumps(facts))
`

const Facts = Schema.Struct({
  version: Schema.String,
  backends: Schema.Array(Schema.String),
  gpus: Schema.Int,
  /** Whether torch has a flight recorder that the probe turns on and reads, unless its groups cannot be read at all. */
  recorded: Schema.optional(Schema.Boolean),
  unreadable: Schema.optional(Schema.String)
})

const decodeFacts = Schema.decodeUnknownOption(Schema.parseJson(Schema.NullOr(Facts)))

/** In the order in which torch looks for them. */
const recorderSizes = ["TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"]

const withoutRecorder =
  "hangs are read from stacks and counters: a wait for a send or a receive on a GPU cannot be seen, and a mismatch may get only a warning"

/** Says what would keep hangs from being seen, if anything. */
const examineHangs = ({ recorded, unreadable, version }: typeof Facts.Type): Finding | undefined => {
  if (unreadable !== undefined) {
    const found = `they cannot be seen in collectives: the process groups of torch ${version} cannot be read (${unreadable})`
    return hangs.note(found, "Use a torch from 2.1 to 2.13, or set --output-timeout.")
  }
  if (!recorded) {
    return hangs.note(`torch ${version} keeps no flight recorder, so ${withoutRecorder}`, "Use torch 2.8 or later.")
  }
  const name = recorderSizes.find((one) => process.env[one] !== undefined)
  if (name === undefined || Number.parseInt(process.env[name] ?? "", 10) > 0) return undefined
  return hangs.note(
    `${name}=${process.env[name]} turns torch's flight recorder off, so ${withoutRecorder}`,
    `Unset ${name}.`
  )
}

const examineTorch = Effect.fnUntraced(function* (interpreter: string, packageFolder: string) {
  const { output, status } = yield* exec([interpreter, "-c", describeTorch, packageFolder], { timeout: "2 minutes" })
  const lines = output.split("\n")
  const facts = Option.getOrUndefined(Option.firstSomeOf(lines.map((line) => decodeFacts(line))))
  if (facts === undefined) {
    const cause = status === undefined ? "it took more than 2 min" : lines.at(-1)
    return [torch.problem(`it cannot be imported: ${cause}`, `Run ${interpreter} -c "import torch" to see why.`)]
  }
  if (facts === null)
    return [torch.note("it is not installed", "Activate the environment that has it, or set PYTHON_EXEC.")]
  if (facts.backends.length === 0) {
    return [torch.problem(`${facts.version} has neither gloo nor NCCL`, "Install a build with torch.distributed.")]
  }
  const found = `${facts.version}, with ${facts.backends.join(" and ")}; CUDA devices: ${facts.gpus}`
  const note = examineHangs(facts)
  return note === undefined ? [torch.ok(`${found}; hangs can be seen`)] : [torch.ok(found), note]
})

export const examinePython: Effect.Effect<ReadonlyArray<Finding>> = Effect.gen(function* () {
  const found = findPython(process.env)
  if (Either.isLeft(found)) {
    return process.env.PYTHON_EXEC
      ? [python.problem(found.left.message, "Correct PYTHON_EXEC, or unset it.")]
      : [python.note("there is none on PATH", "For Python scripts, activate an environment or set PYTHON_EXEC.")]
  }
  const { output } = yield* exec([found.right, "--version"], { timeout: "30 seconds" })
  const [version, major, minor] = /^Python (\d+)\.(\d+)\S*/.exec(output) ?? []
  if (version === undefined)
    return [python.problem(`${found.right} does not answer as Python does`, "Set PYTHON_EXEC to another.")]
  if (Number(major) < 3 || (major === "3" && Number(minor) < 9)) {
    return [python.note(`${found.right} is ${version}`, "Hang diagnosis and warm restarts need 3.9 or later.")]
  }
  const rest = yield* Either.match(pythonFolder(), {
    onLeft: ({ message }) => Effect.succeed([python.problem(message, "No Python script can run without it.")]),
    onRight: (folder) => examineTorch(found.right, folder)
  })
  return [python.ok(`${found.right} is ${version}`), ...rest]
})
