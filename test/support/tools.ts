import { existsSync, readFileSync } from "node:fs"
import { fileURLToPath } from "node:url"

const local = fileURLToPath(new URL("../../.tools/python/bin/python", import.meta.url))

/** The Python of the tests. `npm test` finds or makes one that has torch, and names it in this variable. */
export const python: string = process.env.REGROUP_TEST_PYTHON ?? (existsSync(local) ? local : "python3")

/** Python 3.12 with torch 2.10, transformers, Lightning and accelerate. `npm run test:frameworks` provides it. */
export const frameworksPython = fileURLToPath(new URL("../../.tools/frameworks/bin/python", import.meta.url))

/** What the tests' PyTorch scripts run on. `npm run test:gpu` makes them CUDA and NCCL. */
export const device: string = process.env.REGROUP_TEST_DEVICE ?? "cpu"
export const backend: string = process.env.REGROUP_TEST_BACKEND ?? "gloo"

/** The start of a test's PyTorch script: it defines `backend`, `open_device` and `finish`. */
export const deviceSource: string = readFileSync(new URL("testdevice.py", import.meta.url), "utf8")

/** The tools that `npm test` could not provide. It says so loudly, and in CI it fails instead. */
const missing = (process.env.REGROUP_TEST_MISSING ?? "").split(",")

type Tool = "python" | "torch" | "old-torch" | "jupyter" | "etcd" | "chromium" | "promtool" | "mounts"
type ClusterTool = "namespaces" | "loop" | "slurm" | "kubernetes"

/** For `describe.skipIf(lacks("torch"))`. scripts/support/tools.mjs provides each. */
export const lacks = (tool: Tool | ClusterTool | "frameworks"): boolean => missing.includes(tool)
