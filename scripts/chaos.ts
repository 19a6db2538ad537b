// Runs `regroup chaos` on each example that snapshots, on one node and on three:
//   npx tsx scripts/chaos.ts [FAULTS FOR EACH] [SEED] [CAMPAIGN...]
// It needs the built command, and the Python that `npm run test:frameworks` provides.
import { spawnSync } from "node:child_process"
import { mkdtempSync, rmSync, writeFileSync } from "node:fs"
import { tmpdir } from "node:os"
import { join } from "node:path"
import { frameworksPython } from "../test/support/tools.js"
import { root } from "./support/setup.mjs"

const [faults = "125", seed = "1", ...chosen] = process.argv.slice(2)

const examples = {
  ddp: "examples/steps.py",
  fsdp2: "examples/fsdp2.py",
  trainer: "--auto-resume examples/hf_trainer.py --out {out} --save-every 200",
  // With no checkpoints of Lightning's own: a job that has lost its supervisor may take one, and that repeats batches.
  lightning: "--auto-resume examples/lightning_fit.py --out {out} --save-every 1000000"
}
// A new supervisor or node must import its packages, which takes thirty times as long as a restart.
const layouts = {
  1: { flags: "--nproc-per-node 3", kinds: { kill: 20, freeze: 3, preempt: 1, supervisor: 1 } },
  3: { flags: "--nnodes 3 --nproc-per-node 1", kinds: { kill: 18, freeze: 3, node: 2, preempt: 1, supervisor: 1 } }
}
const campaigns = Object.entries(examples).flatMap(([example, program]) =>
  Object.entries(layouts).map(([nodes, layout]) => ({ name: `${example}-${nodes}`, program, ...layout }))
)

const folder = mkdtempSync(join(tmpdir(), "regroup-chaos-"))
for (const [index, { flags, kinds, name, program }] of campaigns.entries()) {
  if (chosen.length > 0 && !chosen.includes(name)) continue
  const round = Object.entries(kinds).flatMap(([kind, count]) => Array<string>(count).fill(kind))
  const chaos = `--json --faults ${faults} --seed ${Number(seed) + index} --kinds ${round} --compare {out}/weights`
  const job = `${flags} --persist-every 5s ${program} --steps 600 --step-time 0.05 --weights {out}/weights`
  console.error(`\n${name}`)
  const { status, stdout } = spawnSync(
    process.execPath,
    ["dist/cli/bin.js", "chaos", "--dir", join(folder, name), ...`${chaos} -- ${job}`.split(" ")],
    {
      cwd: root,
      env: { ...process.env, PYTHON_EXEC: frameworksPython, HF_HUB_OFFLINE: "1", GLOO_SOCKET_IFNAME: "lo" },
      stdio: ["ignore", "pipe", "inherit"]
    }
  )
  writeFileSync(join(folder, `${name}.json`), stdout)
  if (status === 0) rmSync(join(folder, name), { recursive: true })
  else process.exitCode = 1
}
console.error(`\nThe findings, and the jobs of each campaign that had a problem, are in ${folder}`)
