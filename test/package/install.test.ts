import { execFileSync } from "node:child_process"
import { cpSync, existsSync, readdirSync, writeFileSync } from "node:fs"
import { join } from "node:path"
import { expect, it } from "vitest"
import { words } from "../cli/support.js"
import { root, start, workspace } from "../support/job.js"
import { lacks } from "../support/tools.js"

const run = async (cwd: string, line: string) => {
  const [command, ...args] = words(line)
  const env = { npm_config_prefer_offline: "true", npm_config_audit: "false", npm_config_fund: "false" }
  const { code, stderr, stdout } = await start(command, args, { cwd, env }).finished
  expect(code, `${line}\n${stdout}\n${stderr}`).toBe(0)
  return stdout
}

/** The working tree as a repository of its own: packing rebuilds dist/, which other tests are using. */
const freshClone = async () => {
  const clone = workspace()
  const listed = execFileSync("git", words("ls-files -z --cached --others --exclude-standard"), { cwd: root })
  for (const file of `${listed}`.split("\0").filter((file) => file && existsSync(join(root, file)))) {
    cpSync(join(root, file), join(clone, file))
  }
  await run(clone, "git init -q")
  await run(clone, "git add -A")
  await run(clone, "git -c user.name=test -c user.email=test@example.com -c commit.gpgsign=false commit -qm test")
  return clone
}

const program = `
import * as Effect from "effect/Effect"
import { Collective, launch } from "effect-regroup"
import "effect-regroup/testing"
console.log(JSON.stringify(await Effect.runPromise(launch(Effect.map(Collective, ({ rank }) => rank), { worldSize: 2 }))))
`

/** With `skipLibCheck` off, a declaration that the package lacks is an error. */
const compilerOptions = {
  strict: true,
  module: "NodeNext",
  types: ["node"],
  typeRoots: [join(root, "node_modules/@types")]
}

const expectToWorkFrom = async (source: string) => {
  const app = workspace({
    "package.json": "{}",
    "tsconfig.json": JSON.stringify({ compilerOptions, files: ["main.mts"] }),
    "main.mts": program,
    "job.ts": "console.log('typed' as string)"
  })
  await run(app, `npm install effect@3 ${source}`)
  expect(readdirSync(join(app, "node_modules"))).not.toContain("@effect")
  await run(app, join(root, "node_modules/.bin/tsc"))
  expect(await run(app, "node main.mjs")).toBe("[0,1]\n")
  expect(await run(app, "node_modules/.bin/regroup job.ts")).toBe("typed\n")
  // Each of these loads a file by its path, which no import leads to.
  await run(app, "node --import ./node_modules/effect-regroup/dist/standby.js --eval 0")
  await run(app, "node_modules/.bin/regroup demo --no-faults")
  await run(app, "node_modules/.bin/regroup report")
  if (lacks("python")) return
  writeFileSync(join(app, "job.py"), "import regroup; print(regroup.broadcast('shipped'))")
  expect(await run(app, "node_modules/.bin/regroup --warm on job.py")).toBe("shipped\n")
}

it("starts from a fresh clone, and installs from its tarball and its git URL", { timeout: 480_000 }, async () => {
  const clone = await freshClone()
  await run(clone, "npm start")
  expect(await run(clone, "npm start --silent -- --no-python echo hello")).toBe("hello\n")
  expect(await run(clone, "git status --porcelain")).toBe("")
  const tarball = join(clone, (await run(clone, "npm pack --silent")).trim())
  // The command's modules are in its bundle, and the page's in its script.
  expect(await run(clone, `tar -tf ${tarball}`)).not.toMatch(
    /dist\/(bin\.|programs\/(cli|demo|views\/report)\/)|\.cache$/m
  )
  await expectToWorkFrom(tarball)
  await expectToWorkFrom(`git+file://${clone}`)
})
