// `npm test` and `npm run test:SUITE`. The arguments after the suite's name go to vitest.
import { spawnSync } from "node:child_process"
import { root, setUp, tell } from "./support/setup.mjs"
import { inCi, provide } from "./support/tools.mjs"

/** What each suite needs beside Python, torch and etcd. A suite other than the first is the folder test/NAME. */
const suites = {
  main: ["jupyter", "old-torch", "chromium", "promtool", "mounts"],
  cluster: ["namespaces", "slurm", "kubernetes"],
  frameworks: ["frameworks"]
}
const [suite, ...args] = process.argv.slice(2)

setUp()
const skipped = provide(["python", "torch", "etcd", ...suites[suite]])
if (skipped) tell(skipped)
if (skipped && inCi) process.exit(1)

const { status } = spawnSync(process.execPath, ["node_modules/vitest/vitest.mjs", "run", "--project", suite, ...args], {
  cwd: root,
  stdio: "inherit"
})
if (skipped) tell(skipped)
process.exit(status ?? 1)
