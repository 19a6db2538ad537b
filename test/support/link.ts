import { cpSync, mkdirSync, symlinkSync } from "node:fs"
import { join } from "node:path"
import { fileURLToPath } from "node:url"

const root = fileURLToPath(new URL("../..", import.meta.url))

/** Gives a folder the built package and one Effect, without npm. */
export const linkEffect = (folder: string, effect: 3 | 4): void => {
  const link = (name: string, target = join("node_modules", name)) =>
    symlinkSync(join(root, target), join(folder, "node_modules", name))
  mkdirSync(join(folder, "node_modules"), { recursive: true })
  for (const name of ["@types", "vitest"]) link(name)
  if (effect === 3) {
    link("effect-regroup", ".")
    for (const name of ["effect", "@effect"]) link(name)
    return
  }
  // A copy, since Node would follow a link to this repository's own Effect.
  for (const part of ["package.json", "dist", "python/regroup"]) {
    cpSync(join(root, part), join(folder, "node_modules/effect-regroup", part), { recursive: true })
  }
  link("effect", "node_modules/effect4")
  for (const name of ["@exodus", "tsx"]) link(name)
}
