// Makes a fresh clone ready to run. It uses nothing but Node, since nothing else may be installed yet.
import { spawnSync } from "node:child_process"
import { createHash } from "node:crypto"
import { existsSync, readdirSync, readFileSync } from "node:fs"
import { join } from "node:path"
import { fileURLToPath } from "node:url"

export const root = fileURLToPath(new URL("../..", import.meta.url))

/** @type {(message: string) => void} */
export const tell = (message) => void process.stderr.write(`${message}\n`)

/**
 * Runs a step of the set-up. What it prints goes to standard error, which keeps standard output for the real work.
 * @type {(command: string, args: ReadonlyArray<string>) => boolean}
 */
export const step = (command, args) => spawnSync(command, args, { cwd: root, stdio: ["ignore", 2, 2] }).status === 0

/** @type {(...path: Array<string>) => Record<string, unknown> | undefined} */
const readJson = (...path) =>
  existsSync(join(root, ...path)) ? JSON.parse(readFileSync(join(root, ...path), "utf8")) : undefined

export const buildStamp = join(root, "dist/.inputs")

/**
 * A hash of all that the build reads. File times would not do: a checkout resets them.
 * @type {() => string}
 */
export const buildInputs = () => {
  const sources = readdirSync(join(root, "src"), { recursive: true, withFileTypes: true })
    .filter((entry) => entry.isFile())
    .map((entry) => join(entry.parentPath, entry.name))
  const scripts = ["build", "support/effects", "support/notices"].map((name) => `scripts/${name}.mjs`)
  const settings = ["package.json", "tsconfig.json", ...scripts].map((file) => join(root, file))
  const hash = createHash("sha256").update(process.version)
  for (const file of [...sources.sort(), ...settings]) hash.update(file).update(readFileSync(file))
  return hash.digest("hex")
}

const isInstalled = () => {
  const { dependencies, devDependencies } = readJson("package.json")
  const { packages } = readJson("package-lock.json")
  return Object.keys({ ...dependencies, ...devDependencies }).every((name) => {
    const installed = readJson("node_modules", name, "package.json")
    return installed !== undefined && installed.version === packages[`node_modules/${name}`]?.version
  })
}

/** Installs and builds, where that has not been done for these sources. */
export const setUp = () => {
  if (!isInstalled()) {
    tell("Installing the npm packages...")
    const flags = ["--no-save", "--include=dev", "--ignore-scripts", "--no-audit", "--no-fund", "--loglevel=error"]
    if (!step("npm", ["install", ...flags])) process.exit(1)
  }
  if (!existsSync(buildStamp) || readFileSync(buildStamp, "utf8") !== buildInputs()) {
    tell("Building...")
    if (!step(process.execPath, ["scripts/build.mjs"])) process.exit(1)
  }
}
