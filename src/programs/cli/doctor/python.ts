import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import * as Option from "effect/Option"
import * as Schema from "effect/Schema"
import { capture } from "../../../layers/devices/capture.js"
import { findPython } from "../run/program.js"
import { about, type Finding } from "./finding.js"

const [python, torch] = [about("Python"), about("PyTorch")]

const describeTorch = `
import importlib.util, json
facts = None
if importlib.util.find_spec("torch"):
    import torch, torch.distributed as dist
    backends = [name for name in ("gloo", "nccl") if dist.is_available() and getattr(dist, f"is_{name}_available")()]
    facts = {"version": torch.__version__, "backends": backends, "gpus": torch.cuda.device_count()}
print("\\n" + json.dumps(facts))
`

const decodeFacts = Schema.decodeUnknownOption(
  Schema.parseJson(
    Schema.NullOr(Schema.Struct({ version: Schema.String, backends: Schema.Array(Schema.String), gpus: Schema.Int }))
  )
)

const examineTorch = Effect.fnUntraced(function* (interpreter: string) {
  const { output, status } = yield* capture([interpreter, "-c", describeTorch], "2 minutes")
  const lines = output.split("\n")
  const facts = Option.getOrUndefined(Option.firstSomeOf(lines.map((line) => decodeFacts(line))))
  if (facts === undefined) {
    const cause = status === undefined ? "it took more than 2 min" : lines.at(-1)
    return torch.problem(`it cannot be imported: ${cause}`, `Run ${interpreter} -c "import torch" to see why.`)
  }
  if (facts === null)
    return torch.note("it is not installed", "Activate the environment that has it, or set PYTHON_EXEC.")
  if (facts.backends.length === 0) {
    return torch.problem(`${facts.version} has neither gloo nor NCCL`, "Install a build with torch.distributed.")
  }
  return torch.ok(`${facts.version}, with ${facts.backends.join(" and ")}; CUDA devices: ${facts.gpus}`)
})

export const examinePython: Effect.Effect<ReadonlyArray<Finding>> = Effect.gen(function* () {
  const found = findPython(process.env)
  if (Either.isLeft(found)) {
    return process.env.PYTHON_EXEC
      ? [python.problem(found.left.message, "Correct PYTHON_EXEC, or unset it.")]
      : [python.note("there is none on PATH", "For Python scripts, activate an environment or set PYTHON_EXEC.")]
  }
  const { output } = yield* capture([found.right, "--version"], "30 seconds")
  const [version, major, minor] = /^Python (\d+)\.(\d+)\S*/.exec(output) ?? []
  if (version === undefined)
    return [python.problem(`${found.right} does not answer as Python does`, "Set PYTHON_EXEC to another.")]
  if (Number(major) < 3 || (major === "3" && Number(minor) < 9)) {
    return [python.note(`${found.right} is ${version}`, "Hang diagnosis and warm restarts need 3.9 or later.")]
  }
  return [python.ok(`${found.right} is ${version}`), yield* examineTorch(found.right)]
})
