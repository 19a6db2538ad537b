import { readdirSync, readFileSync } from "node:fs"
import { join } from "node:path"
import * as Regroup from "effect-regroup"
import { expect, it } from "vitest"
import { expectToCompile, expectToRun, readExamples } from "../support/examples.js"
import { root } from "../support/job.js"

const read = (file: string) => readFileSync(join(root, file), "utf8")
const pages = ["README.md", ...readdirSync(join(root, "docs")).map((name) => `docs/${name}`)]
const sources = readdirSync(join(root, "src"), { recursive: true }).map((name) => `src/${name}`)
const examples = readExamples(
  root,
  [...pages, ...sources].filter((file) => /\.(md|ts)$/.test(file))
)

it("every example compiles against the built package, and the types refuse what they should", async () => {
  expect(examples.length).toBeGreaterThan(10)
  const on = (effect: 3 | 4) => examples.filter(({ onEffect4 }) => onEffect4 === (effect === 4))
  await expectToCompile(on(3), { "types.ts": read("test/package/types.ts") })
  await expectToCompile(on(4))
})

it.for(examples.filter(({ runs }) => runs))("the example at $where runs", (example) => expectToRun(example, examples))

it("the error reference has every error, with each of its fields, and every guard", () => {
  const page = read("docs/errors.md")
  const errors = [...Regroup.JobError.members, Regroup.RunFolderError]
  for (const tag of ["RequestError", "ResizeError"]) expect(page).toContain(`| \`${tag}\` |`)
  for (const { fields, _tag: tag } of errors) {
    const row = page.split("\n").find((line) => line.startsWith(`| \`${tag}\` |`))
    expect(row, tag).toBeDefined()
    if (row.includes("| The same |")) continue
    for (const field of Object.keys(fields).slice(2)) expect(row, tag).toContain(`\`${field}\``)
  }
  for (const guard of Object.keys(Regroup).filter((name) => /^is\w+Error$/.test(name))) expect(page).toContain(guard)
})
