import { cpSync, mkdirSync, symlinkSync } from "node:fs"
import { join } from "node:path"
import { root, workspace } from "./job.js"

/** A user's project, which depends on the built package. */
export const project = (files: Record<string, string>): string => {
  const folder = workspace({ "package.json": '{ "type": "module" }', ...files })
  mkdirSync(join(folder, "node_modules"))
  symlinkSync(root, join(folder, "node_modules/effect-regroup"))
  for (const name of ["effect", "@effect", "@types", "vitest"]) {
    symlinkSync(join(root, "node_modules", name), join(folder, "node_modules", name))
  }
  return folder
}

/** The same with Effect 4. The package is a copy, since Node would follow a link to this repository's own Effect. */
export const projectOnEffect4 = (files: Record<string, string>): string => {
  const folder = workspace({ "package.json": '{ "type": "module" }', ...files })
  for (const part of ["package.json", "dist", "python/regroup"]) {
    cpSync(join(root, part), join(folder, "node_modules/effect-regroup", part), { recursive: true })
  }
  symlinkSync(join(root, "node_modules/effect4"), join(folder, "node_modules/effect"))
  for (const name of ["@exodus", "@types", "tsx", "vitest"]) {
    symlinkSync(join(root, "node_modules", name), join(folder, "node_modules", name))
  }
  return folder
}
