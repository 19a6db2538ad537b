import { existsSync, readdirSync, readFileSync } from "node:fs"
import { dirname, join } from "node:path"
import { expect, it } from "vitest"
import { root } from "../support/job.js"

const pages = ["README.md", ...readdirSync(join(root, "docs")).map((name) => `docs/${name}`)].filter((name) =>
  name.endsWith(".md")
)

const proseOf = (page: string) => readFileSync(join(root, page), "utf8").replace(/^```.*?^```$/gms, "")

/** GitHub makes a heading's anchor by dropping its punctuation and joining its words with hyphens. */
const anchorsOf = (page: string) =>
  [...proseOf(page).matchAll(/^#+ (.*)/gm)].map(([, heading]) =>
    heading
      .toLowerCase()
      .replace(/[^\w -]/g, "")
      .replaceAll(" ", "-")
  )

const links = pages.flatMap((page) =>
  [...proseOf(page).matchAll(/\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)/g)].map(([, path, anchor]) => ({
    page,
    target: path === "" ? page : join(dirname(page), path),
    anchor
  }))
)

it("every relative link in the README and the docs leads to a file, and to a heading if it names one", () => {
  expect(links.length).toBeGreaterThan(50)
  const broken = links.filter(
    ({ anchor, target }) => !existsSync(join(root, target)) || (anchor && !anchorsOf(target).includes(anchor))
  )
  expect(broken).toEqual([])
})

it("the README links to every page of the docs", () => {
  const linked = links.filter(({ page }) => page === "README.md").map(({ target }) => target)
  expect(pages.filter((page) => page !== "README.md" && !linked.includes(page))).toEqual([])
})
