// The steps of the build that let one package stand beside Effect 3 or Effect 4.
import { copyFileSync, existsSync, readFileSync, writeFileSync } from "node:fs"
import { dirname, relative } from "node:path"
import { build } from "esbuild"

const effectImport = /^import \* as (\w+) from "effect\/(\w+)";$/gm

/**
 * Node finds every import before it runs any module, so an import that the other Effect lacks would fail before a check
 * could say why. Such modules are taken from Effect's index instead, by way of the file that checks.
 *
 * @type {(options: { files: string[], entries: string[], other: string, guard: string, message: string }) => void}
 */
export const guardAgainst = ({ entries, files, guard, message, other }) => {
  const lacking = new Set()
  for (const file of files) {
    const path = JSON.stringify(`./${relative(dirname(file), guard)}`.replace("./../", "../"))
    const text = readFileSync(file, "utf8").replace(effectImport, (line, local, name) => {
      if (existsSync(`node_modules/${other}/src/${name}.ts`)) return line
      lacking.add(name)
      return `import { ${name} as ${local} } from ${path};`
    })
    writeFileSync(file, entries.includes(file) ? `import ${path};\n${text}` : text)
  }
  const names = [...lacking].sort()
  const lines = [
    'import * as effect from "effect";',
    `if (effect.${names[0]} === undefined) throw new Error(${JSON.stringify(message)});`,
    ...names.map((name) => `export const ${name} = effect.${name};`)
  ]
  writeFileSync(guard, `${lines.join("\n")}\n`)
}

/** In the source, Effect 4 is `effect4`. For an application that uses `effect-regroup/v4`, it is `effect`. */
export const renameEffect4 = (text) => text.replaceAll('"effect4/', '"effect/')

/**
 * Bundles `effect-regroup/v4` with the core and Effect 3, and gives the files.
 * @type {(options: import("esbuild").BuildOptions) => Promise<string[]>}
 */
export const bundleV4 = async (options) => {
  const { dependencies } = JSON.parse(readFileSync("package.json", "utf8"))
  /** @type {import("esbuild").Plugin} */
  const standbyLoadsV4 = {
    name: "standby",
    setup: ({ onResolve }) =>
      onResolve({ filter: /^(effect|\.\/index\.js)$/ }, ({ importer, path }) =>
        importer.endsWith("/src/standby.ts") ? { path, external: true } : undefined
      )
  }
  const { metafile } = await build({
    ...options,
    entryPoints: { index: "src/v4/index.ts", testing: "src/v4/testing.ts", standby: "src/standby.ts" },
    outdir: "dist/v4",
    // src/layers/platform/assets.ts knows this name.
    chunkNames: "regroup-[hash]",
    bundle: true,
    splitting: true,
    format: "esm",
    external: ["effect4", ...Object.keys(dependencies)],
    plugins: [standbyLoadsV4],
    metafile: true
  })
  const files = Object.keys(metafile.outputs)
  for (const file of files) writeFileSync(file, renameEffect4(readFileSync(file, "utf8")))
  copyFileSync("node_modules/effect/LICENSE", "dist/v4/effect.LICENSE")
  return files
}
