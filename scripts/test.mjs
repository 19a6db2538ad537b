// `npm test` and `npm run test:SUITE`. The arguments after the suite's name go to vitest.
import { spawnSync } from "node:child_process"
import { root, setUp, tell } from "./support/setup.mjs"
import { inCi, provide, provideGpu } from "./support/tools.mjs"

/** What each suite needs beside Python, torch and etcd. `cluster`, `frameworks` and `package` are folders of test/. */
const suites = {
  main: ["jupyter", "chromium", "promtool", "mounts"],
  long: ["promtool"],
  cluster: ["namespaces", "loop", "slurm", "kubernetes"],
  frameworks: ["frameworks", "old-torch"],
  package: ["mounts"],
  gpu: []
}
const [suite, ...args] = process.argv.slice(2)

if (suite === "gpu" && !provideGpu()) {
  tell("No GPU was found, so no test was run: no Python here has a torch with NCCL that sees a CUDA device.")
  tell("On a machine with a GPU, name such a Python in REGROUP_TEST_PYTHON.")
  process.exit(inCi ? 1 : 0)
}

setUp()
const skipped = provide(["python", "torch", "etcd", ...suites[suite]])
if (skipped) tell(skipped)
if (skipped && inCi) process.exit(1)

// Only the package's tests reach a registry. The others start many Nodes, and each would first read these.
if (suite !== "package") delete process.env.NODE_EXTRA_CA_CERTS

const { status } = spawnSync(process.execPath, ["node_modules/vitest/vitest.mjs", "run", "--project", suite, ...args], {
  cwd: root,
  stdio: "inherit"
})
if (skipped) tell(skipped)
process.exit(status ?? 1)
