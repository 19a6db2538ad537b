import { readdirSync, readFileSync } from "node:fs"
import { join } from "node:path"

/**
 * The licence of each package that one of these files is from.
 * @type {(files: ReadonlyArray<string>) => string}
 */
export const noticesFor = (files) => {
  const folders = new Set(files.flatMap((file) => /^.*node_modules\/(@[^/]+\/)?[^/]+/.exec(file)?.[0] ?? []))
  const notices = [...folders].sort().map((folder) => {
    const { name, version } = JSON.parse(readFileSync(join(folder, "package.json"), "utf8"))
    const licence = readdirSync(folder).find((file) => /^licen[cs]e/i.test(file))
    if (licence === undefined) throw new Error(`${name} is in a bundle, and has no licence file to go with it.`)
    return `${name} ${version}\n\n${readFileSync(join(folder, licence), "utf8").trim()}\n`
  })
  return ["The bundles of Regroup include these packages.\n", ...notices].join(`\n${"-".repeat(80)}\n\n`)
}
