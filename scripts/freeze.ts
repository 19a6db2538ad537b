// npx tsx scripts/freeze.ts COMMIT: stores what a release offered in test/fixtures/releases/COMMIT, for its test:
// its names, its programs, a run folder that it wrote, and the fields of its JSON.
// Two more files there are written by hand: jobs.json says how to run the Python programs, and more.md holds
// TypeScript programs that the release allowed but its manual did not show.
import { execFileSync } from "node:child_process"
import {
  cpSync,
  existsSync,
  mkdirSync,
  mkdtempSync,
  readdirSync,
  readFileSync,
  rmSync,
  symlinkSync,
  writeFileSync
} from "node:fs"
import { tmpdir } from "node:os"
import { dirname, join } from "node:path"
import { listNames } from "../test/package/names.js"
import { makeSampleRun } from "../test/package/sampleRun.js"
import { root } from "./support/setup.mjs"

const [commit] = process.argv.slice(2)
const fixture = join(root, "test/fixtures/releases", commit ?? "")
if (commit === undefined || existsSync(fixture)) {
  console.error("Usage: npx tsx scripts/freeze.ts COMMIT, for a commit or tag that has not been frozen yet")
  process.exit(2)
}

const write = (file: string, text: string) => {
  mkdirSync(dirname(join(fixture, file)), { recursive: true })
  writeFileSync(join(fixture, file), text)
}

const release = mkdtempSync(join(tmpdir(), "regroup-release-"))
try {
  execFileSync("git", ["archive", "--output", join(release, "tree.tar"), commit], { cwd: root })
  execFileSync("tar", ["-xf", "tree.tar"], { cwd: release })
  symlinkSync(join(root, "node_modules"), join(release, "node_modules"))
  execFileSync("npm", ["run", "--silent", "build"], { cwd: release, stdio: "inherit" })

  const names: Record<string, ReadonlyArray<string>> = {}
  for (const [kind, list] of Object.entries(listNames)) names[kind] = [...new Set(await list(release))].sort()
  write("names.json", `${JSON.stringify(names, undefined, 2)}\n`)

  const fields = await makeSampleRun(release, join(fixture, "sample"))
  write("fields.json", `${JSON.stringify(fields, undefined, 2)}\n`)

  const pages = ["README.md", ...readdirSync(join(release, "docs")).map((name) => `docs/${name}`)]
  for (const page of pages.filter((name) => name.endsWith(".md"))) {
    const text = readFileSync(join(release, page), "utf8")
    const typescript = text.match(/^```(ts|typescript)\b.*?^```\n/gms)
    if (typescript) write(page, typescript.join("\n"))
    for (const [index, [, code]] of [...text.matchAll(/^```python\n(.*?)^```$/gms)].entries()) {
      write(page.replace(/\.md$/, `-${index + 1}.py`), code)
    }
  }
  cpSync(join(release, "examples"), join(fixture, "examples"), { recursive: true })
} finally {
  rmSync(release, { recursive: true })
}
