// `npm test` and `npm run test:cluster`. Other arguments go to vitest.
import { spawnSync } from "node:child_process"
import { root, setUp, tell } from "./support/setup.mjs"
import { inCi, provide } from "./support/tools.mjs"

const cluster = process.argv[2] === "--cluster"
const args = cluster ? ["--config", "vitest.cluster.config.ts", ...process.argv.slice(3)] : process.argv.slice(2)

setUp()
const skipped = provide([
  ...["python", "torch", "etcd"],
  ...(cluster ? ["namespaces", "slurm", "kubernetes"] : ["jupyter", "old-torch", "chromium", "promtool", "mounts"])
])
if (skipped) tell(skipped)
if (skipped && inCi) process.exit(1)

const { status } = spawnSync(process.execPath, ["node_modules/vitest/vitest.mjs", "run", ...args], {
  cwd: root,
  stdio: "inherit"
})
if (skipped) tell(skipped)
process.exit(status ?? 1)
