/**
 * Compiles and runs the `ts` blocks of Markdown pages and of the source's comments, as modules of a user's project.
 *
 * - A first line such as `// worker.ts` saves the block under that name for the page's other blocks, and is not run.
 * - `// prints: text` must appear in the block's output.
 * - A block marked `ts no-run` is only compiled.
 * - A block that imports `effect-regroup/v4`, and every block of docs/effect-4.md, has Effect 4 installed.
 * - A block that imports vitest is run by vitest.
 */
import { mkdirSync, readFileSync, writeFileSync } from "node:fs"
import { dirname, join } from "node:path"
import { transformSync } from "esbuild"
import { expect } from "vitest"
import { root, start } from "./job.js"
import { project } from "./project.js"

export interface Example {
  /** The page and the line. */
  readonly where: string
  readonly code: string
  /** Its path in the project. */
  readonly file: string
  readonly isTest: boolean
  readonly runs: boolean
  readonly onEffect4: boolean
}

/** The examples of these pages, whose paths start from `folder`. */
export const readExamples = (folder: string, pages: ReadonlyArray<string>): ReadonlyArray<Example> =>
  pages.flatMap((page) => {
    const whole = readFileSync(join(folder, page), "utf8")
    const text = page.endsWith(".ts") ? whole.replace(/^ +\* ?/gm, "") : whole
    return [...text.matchAll(/^```(?:ts|typescript)( no-run)?\n(.*?)^```$/gms)].map(({ 1: noRun, 2: code, index }) => {
      const line = text.slice(0, index).split("\n").length
      const name = /^\/\/ (\S+\.ts)\n/.exec(code)?.[1]
      const isTest = /from "(@effect\/)?vitest"/.test(code)
      const file = join(page.replace(/\.(md|ts)$/, ""), name ?? `line-${line}${isTest ? ".test" : ""}.ts`)
      const onEffect4 = page === "docs/effect-4.md" || code.includes('from "effect-regroup/v4')
      return { where: `${page}:${line}`, code, file, isTest, onEffect4, runs: !noRun && (isTest || name === undefined) }
    })
  })

const projectOf = (examples: ReadonlyArray<Example>, files: Record<string, string> = {}) => {
  const folder = project(files, examples.some(({ onEffect4 }) => onEffect4) ? 4 : 3)
  for (const { code, file } of examples) {
    mkdirSync(dirname(join(folder, file)), { recursive: true })
    writeFileSync(join(folder, file), code)
  }
  return folder
}

const node = (cwd: string, ...args: Array<string>) => start(process.execPath, args, { cwd }).finished

/** Checks the types of the examples, and of any other `files`, against the built package. All are for one Effect. */
export const expectToCompile = async (examples: ReadonlyArray<Example>, files: Record<string, string> = {}) => {
  const compilerOptions = { strict: true, target: "ES2023", module: "NodeNext", types: ["node"], skipLibCheck: true }
  const folder = projectOf(examples, { "tsconfig.json": JSON.stringify({ compilerOptions }), ...files })
  const compiled = await node(folder, join(root, "node_modules/typescript/bin/tsc"), "--noEmit")
  expect(compiled).toMatchObject({ stdout: "", code: 0 })
}

/** Runs one of the examples, beside those that it may import. */
export const expectToRun = async ({ code, file, isTest, onEffect4 }: Example, all: ReadonlyArray<Example>) => {
  const examples = all.filter((other) => other.onEffect4 === onEffect4)
  const folder = projectOf(examples)
  // Under a TypeScript loader, importing Effect would cost much more.
  const compiled = (source: string) => join(folder, source.replace(/\.ts$/, ".js"))
  for (const example of examples.filter((other) => !other.isTest && (other.file === file || !other.runs))) {
    writeFileSync(compiled(example.file), transformSync(example.code, { loader: "ts", target: "node20" }).code)
  }
  const ran = isTest
    ? await node(folder, join(root, "node_modules/vitest/vitest.mjs"), "run", file)
    : await node(dirname(join(folder, file)), compiled(file))
  expect(ran.code, ran.stdout + ran.stderr).toBe(0)
  for (const [, text] of code.matchAll(/\/\/ prints: (.*)/g)) expect(ran.stdout).toContain(text)
}
