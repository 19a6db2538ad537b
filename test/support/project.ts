import { mkdirSync, symlinkSync } from "node:fs"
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
