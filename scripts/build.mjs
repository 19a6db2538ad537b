// Builds the library as plain ESM with types, and the command as a bundle, which starts several times faster.
import { execFileSync, spawnSync } from "node:child_process"
import { createHash } from "node:crypto"
import { chmodSync, mkdtempSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs"
import { tmpdir } from "node:os"
import { join, resolve } from "node:path"
import { build } from "esbuild"
import { buildInputs, buildStamp, root, step } from "./support/setup.mjs"

process.chdir(root)
const inputs = buildInputs()
rmSync("dist", { recursive: true, force: true })
const tsc = "node_modules/typescript/bin/tsc"
if (!step(process.execPath, [tsc])) process.exit(1)

const forNode = { platform: "node", target: "node20", logLevel: "warning" }

// Of what tsc wrote, the library keeps only the modules and the declarations that its entry points lead to.
const exported = Object.values(JSON.parse(readFileSync("package.json", "utf8")).exports).filter(({ types }) => types)
const { metafile } = await build({
  ...forNode,
  entryPoints: [...exported.map((entry) => entry.default), "dist/standby.js"],
  outdir: "dist/unwritten",
  write: false,
  bundle: true,
  format: "esm",
  packages: "external",
  metafile: true
})
const listFiles = ["--ignoreConfig", "--listFilesOnly", "--module", "nodenext", ...exported.map(({ types }) => types)]
const declarations = execFileSync(process.execPath, [tsc, ...listFiles], { encoding: "utf8" }).split("\n")
const reached = new Set([...Object.keys(metafile.inputs), ...declarations].map((file) => resolve(file)))
for (const entry of readdirSync("dist", { recursive: true, withFileTypes: true })) {
  const file = resolve(entry.parentPath, entry.name)
  if (entry.isFile() && !reached.has(file)) rmSync(file)
}

await build({
  ...forNode,
  entryPoints: ["src/programs/demo/worker.ts"],
  outfile: "dist/cli/demo-worker.js",
  bundle: true,
  format: "esm"
})
// One function, for src/bin.ts to call: Node 20 has no code cache for ES modules. What the source loads with a dynamic
// import is still set up only when it is asked for.
await build({
  ...forNode,
  entryPoints: ["src/programs/cli/entry.ts"],
  outfile: "dist/cli/regroup.cjs",
  bundle: true,
  format: "cjs",
  supported: { "dynamic-import": false },
  define: { "import.meta.url": "binUrl" },
  banner: { js: '(function (require, binUrl) { "use strict";' },
  footer: { js: "})" }
})
const bundleHash = createHash("sha256").update(readFileSync("dist/cli/regroup.cjs")).digest("hex").slice(0, 12)
await build({
  ...forNode,
  entryPoints: ["src/bin.ts"],
  outfile: "dist/cli/bin.js",
  define: { bundleHash: JSON.stringify(bundleHash) }
})
// Every report holds a copy of uPlot, so its licence goes with it.
await build({
  entryPoints: ["src/page/main.ts", "src/page/style.css"],
  outdir: "dist/page",
  bundle: true,
  minify: true,
  logLevel: "warning",
  banner: {
    js: `/* This script includes uPlot.\n\n${readFileSync("node_modules/uplot/LICENSE", "utf8").replaceAll("\r", "")}*/`
  }
})
chmodSync("dist/cli/bin.js", 0o755)

// A first job leaves the code cache behind.
const runDir = mkdtempSync(join(tmpdir(), "regroup-build-"))
const job = ["dist/cli/bin.js", "--run-dir", runDir, "--no-python", "echo"]
spawnSync(process.execPath, job, { env: { PATH: process.env.PATH }, stdio: "ignore", timeout: 30_000 })
rmSync(runDir, { recursive: true, force: true })
writeFileSync(buildStamp, inputs)
