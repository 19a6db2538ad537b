// Builds the library as plain ESM with types, and the command as a bundle, which starts several times faster.
import { execFileSync } from "node:child_process"
import { chmodSync, rmSync, writeFileSync } from "node:fs"
import { build } from "esbuild"
import { buildInputs, buildStamp, root } from "./support/setup.mjs"

process.chdir(root)
const inputs = buildInputs()
rmSync("dist", { recursive: true, force: true })
execFileSync(process.execPath, ["node_modules/typescript/bin/tsc"], { stdio: "inherit" })
await build({
  entryPoints: ["src/bin.ts"],
  outdir: "dist/cli",
  bundle: true,
  splitting: true,
  platform: "node",
  format: "esm",
  target: "node20",
  logLevel: "warning",
  banner: { js: 'const require = (await import("node:module")).createRequire(import.meta.url);' }
})
chmodSync("dist/cli/bin.js", 0o755)
writeFileSync(buildStamp, inputs)
