// `npm run lint`: Biome and ruff on all code; tsc, mypy, dependency-cruiser and Knip on the source.
import { step, tell } from "./support/setup.mjs"
import { provide } from "./support/tools.mjs"

const missing = provide(["linters"])
if (missing) tell(missing)

const checks = [
  ["node_modules/.bin/biome", "ci", "--error-on-warnings", "."],
  ["node_modules/.bin/tsc", "--noEmit"],
  ["node_modules/.bin/tsc", "-p", "src/page"],
  ["node_modules/.bin/depcruise", "src"],
  // A test may be the only user of an export, but not of a file.
  ["node_modules/.bin/knip", "--include", "exports,types,unresolved"],
  ["node_modules/.bin/knip", "--production", "--include", "files"],
  [".tools/python/bin/ruff", "check", "."],
  [".tools/python/bin/ruff", "format", "--check", "."],
  [".tools/python/bin/mypy", "--strict", "--config-file", "python/pyproject.toml", "python/regroup"]
]
const failed = checks.filter(([command, ...args]) => !step(command, args))
for (const check of failed) tell(`Failed: ${check.join(" ")}`)
process.exit(failed.length === 0 ? 0 : 1)
