/**
 * Compiles and runs each `ts` block of the README and the docs, as a module of a user's project.
 *
 * - A first line such as `// worker.ts` saves the block under that name for the page's other blocks, and is not run.
 * - `// prints: text` must appear in the block's output.
 * - A block marked `ts no-run` is only compiled.
 * - A block that imports vitest is run by vitest.
 */
import { existsSync, mkdirSync, readdirSync, readFileSync, writeFileSync } from "node:fs"
import { dirname, join } from "node:path"
import * as Regroup from "effect-regroup"
import { transformSync } from "esbuild"
import { expect, it } from "vitest"
import { root, start } from "../support/job.js"
import { project } from "./project.js"

const read = (file: string) => readFileSync(join(root, file), "utf8")
const pages = ["README.md", ...readdirSync(join(root, "docs")).map((name) => `docs/${name}`)].filter(
  (page) => page.endsWith(".md") && existsSync(join(root, page))
)

const blocks = pages.flatMap((page) => {
  const text = read(page)
  return [...text.matchAll(/^```(?:ts|typescript)( no-run)?\n(.*?)^```$/gms)].map(({ 1: noRun, 2: code, index }) => {
    const line = text.slice(0, index).split("\n").length
    const name = /^\/\/ (\S+\.ts)\n/.exec(code)?.[1]
    const isTest = /from "(@effect\/)?vitest"/.test(code)
    const file = join(page.replace(".md", ""), name ?? `line-${line}${isTest ? ".test" : ""}.ts`)
    return { where: `${page}:${line}`, code, file, isTest, runs: !noRun && (isTest || name === undefined) }
  })
})

const examples = () => {
  const compilerOptions = { strict: true, target: "ES2023", module: "NodeNext", types: ["node"], skipLibCheck: true }
  const folder = project({
    "tsconfig.json": JSON.stringify({ compilerOptions }),
    "types.ts": read("test/library/types.ts")
  })
  for (const { code, file } of blocks) {
    mkdirSync(dirname(join(folder, file)), { recursive: true })
    writeFileSync(join(folder, file), code)
  }
  return folder
}

const node = (cwd: string, ...args: Array<string>) => start(process.execPath, args, { cwd }).finished

it("every example compiles against the built package, and the types refuse what they should", async () => {
  expect(blocks.length).toBeGreaterThan(10)
  const compiled = await node(examples(), join(root, "node_modules/typescript/bin/tsc"), "--noEmit")
  expect(compiled).toMatchObject({ stdout: "", code: 0 })
})

it.for(blocks.filter(({ runs }) => runs))("the example at $where runs", async ({ code, file, isTest }) => {
  const folder = examples()
  // Under a TypeScript loader, importing Effect would cost much more.
  const compiled = (source: string) => join(folder, source.replace(/\.ts$/, ".js"))
  for (const block of blocks.filter((other) => !other.isTest && (other.file === file || !other.runs))) {
    writeFileSync(compiled(block.file), transformSync(block.code, { loader: "ts", target: "node20" }).code)
  }
  const ran = isTest
    ? await node(folder, join(root, "node_modules/vitest/vitest.mjs"), "run", file)
    : await node(dirname(join(folder, file)), compiled(file))
  expect(ran.code, ran.stdout + ran.stderr).toBe(0)
  for (const [, text] of code.matchAll(/\/\/ prints: (.*)/g)) expect(ran.stdout).toContain(text)
})

it("the error reference has every error, with each of its fields, and every guard", () => {
  const page = read("docs/errors.md")
  const errors = [...Regroup.JobError.members, Regroup.RunFolderError]
  for (const { fields, _tag: tag } of errors) {
    const row = page.split("\n").find((line) => line.startsWith(`| \`${tag}\` |`))
    expect(row, tag).toBeDefined()
    if (row.includes("| The same |")) continue
    for (const field of Object.keys(fields).slice(2)) expect(row, tag).toContain(`\`${field}\``)
  }
  for (const guard of Object.keys(Regroup).filter((name) => /^is\w+Error$/.test(name))) expect(page).toContain(guard)
})
