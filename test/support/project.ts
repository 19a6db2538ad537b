import { workspace } from "./job.js"
import { linkEffect } from "./link.js"

/** A user's project, which depends on the built package. */
export const project = (files: Record<string, string>, effect: 3 | 4 = 3): string => {
  const folder = workspace({ "package.json": '{ "type": "module" }', ...files })
  linkEffect(folder, effect)
  return folder
}
