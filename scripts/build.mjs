// Builds the library as plain ESM with types, and the command as a bundle, which starts several times faster.
import { execFileSync, spawnSync } from "node:child_process"
import { createHash } from "node:crypto"
import { chmodSync, cpSync, mkdtempSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs"
import { tmpdir } from "node:os"
import { join, resolve } from "node:path"
import { build } from "esbuild"
import { bundleV4, guardAgainst, renameEffect4 } from "./support/effects.mjs"
import { noticesFor } from "./support/notices.mjs"
import { buildInputs, buildStamp, root, step } from "./support/setup.mjs"

process.chdir(root)
const inputs = buildInputs()
rmSync("dist", { recursive: true, force: true })
const tsc = "node_modules/typescript/bin/tsc"
if (!step(process.execPath, [tsc])) process.exit(1)

const forNode = { platform: "node", target: "node20", logLevel: "warning" }

// Of what tsc wrote, the library keeps only the modules and the declarations that its entry points lead to.
const entries = ["dist/index.js", "dist/testing.js"]
const { metafile } = await build({
  ...forNode,
  entryPoints: [...entries, "dist/standby.js"],
  outdir: "dist/unwritten",
  write: false,
  bundle: true,
  format: "esm",
  packages: "external",
  metafile: true
})
const declarationsOf = (folder) => {
  const args = [
    "--ignoreConfig",
    "--listFilesOnly",
    "--module",
    "nodenext",
    `${folder}/index.d.ts`,
    `${folder}/testing.d.ts`
  ]
  const listed = execFileSync(process.execPath, [tsc, ...args], { encoding: "utf8" }).split("\n")
  return listed.map((file) => resolve(file))
}
const [modules, v4Declarations] = [Object.keys(metafile.inputs), declarationsOf("dist/v4")]
const reached = new Set([...modules.map((file) => resolve(file)), ...declarationsOf("dist"), ...v4Declarations])
for (const entry of readdirSync("dist", { recursive: true, withFileTypes: true })) {
  const file = resolve(entry.parentPath, entry.name)
  if (entry.isFile() && !reached.has(file)) rmSync(file)
}
guardAgainst({
  other: "effect4",
  files: modules,
  entries,
  guard: "dist/effect.js",
  message:
    'effect-regroup is for Effect 3, and Effect 4 is installed. Import "effect-regroup/v4" and "effect-regroup/v4/testing".'
})

for (const file of v4Declarations.filter((file) => file.startsWith(resolve("dist")))) {
  const text = readFileSync(file, "utf8")
  if (!file.startsWith(resolve("dist/v4")) || /(^import .* from |import\()"effect\//m.test(text)) {
    throw new Error(`The types of effect-regroup/v4 lead to ${file}, which is of Effect 3. See src/v4/shapes.ts.`)
  }
  writeFileSync(file, renameEffect4(text))
}
const v4Modules = await bundleV4(forNode)
guardAgainst({
  other: "effect",
  files: v4Modules,
  entries: ["dist/v4/index.js", "dist/v4/testing.js"],
  guard: "dist/v4/effect.js",
  message:
    'effect-regroup/v4 is for Effect 4, and Effect 3 is installed. Import "effect-regroup" and "effect-regroup/testing".'
})

/** The source files of the bundles, whose licences must go with them. */
const bundled = []
const bundle = async (options) => {
  const { metafile } = await build({ ...options, bundle: true, metafile: true })
  for (const { inputs } of Object.values(metafile.outputs)) bundled.push(...Object.keys(inputs))
}

await bundle({
  ...forNode,
  entryPoints: ["src/programs/demo/worker.ts"],
  outfile: "dist/cli/demo-worker.js",
  format: "esm"
})
await build({
  ...forNode,
  entryPoints: ["src/programs/cli/chaos/stall.ts"],
  outfile: "dist/cli/stall.cjs",
  format: "cjs"
})
// One function, for src/bin.ts to call: Node 20 has no code cache for ES modules. What the source loads with a dynamic
// import is still set up only when it is asked for.
await bundle({
  ...forNode,
  entryPoints: ["src/programs/cli/entry.ts"],
  outfile: "dist/cli/regroup.cjs",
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
await bundle({
  entryPoints: ["src/page/main.ts", "src/page/style.css"],
  outdir: "dist/page",
  minify: true,
  logLevel: "warning",
  banner: {
    js: `/* This script includes uPlot.\n\n${readFileSync("node_modules/uplot/LICENSE", "utf8").replaceAll("\r", "")}*/`
  }
})
writeFileSync("dist/NOTICES", noticesFor(bundled))
cpSync("src/programs/cli/wrap/torchrun", "dist/cli/wrap/torchrun")
for (const file of ["dist/cli/bin.js", "dist/cli/wrap/torchrun"]) chmodSync(file, 0o755)

// A first job leaves the code cache behind.
const runDir = mkdtempSync(join(tmpdir(), "regroup-build-"))
const job = ["dist/cli/bin.js", "--run-dir", runDir, "--no-python", "echo"]
spawnSync(process.execPath, job, { env: { PATH: process.env.PATH }, stdio: "ignore", timeout: 30_000 })
rmSync(runDir, { recursive: true, force: true })
writeFileSync(buildStamp, inputs)
