import { accessSync } from "node:fs"
import Module from "node:module"
import { dirname, join } from "node:path"
import { pathToFileURL } from "node:url"
import * as Data from "effect/Data"
import * as Either from "effect/Either"
import { describeCause } from "./files.js"

/*
 * The files that the package ships beside its code. This module runs from src/, from dist/, from the command's bundle
 * and from an application's own bundle, so it asks Node where the package is. Nothing is looked for until it is needed.
 */

export class MissingAssetError extends Data.TaggedError("MissingAssetError")<{
  readonly asset: string
  readonly reason: string
}> {
  override get message(): string {
    return `Regroup cannot find ${this.asset}: ${this.reason}`
  }
}

type Found<A = string> = Either.Either<A, MissingAssetError>

const resolve = (asset: string, specifier: string): Found =>
  Either.try({
    // A bundle in CommonJS has no `import.meta.url`.
    try: () => Module.createRequire(import.meta.url ?? __filename).resolve(specifier),
    catch: () =>
      new MissingAssetError({
        asset,
        reason: `Node cannot resolve ${specifier}. A bundled application needs effect-regroup installed in a node_modules above it`
      })
  })

const inPackage = (asset: string, path: string): Found =>
  Either.flatMap(resolve(asset, "effect-regroup/package.json"), (manifest) => {
    const file = join(dirname(manifest), path)
    return Either.try({
      try: () => {
        accessSync(file)
        return file
      },
      catch: (cause) =>
        new MissingAssetError({ asset, reason: `${file}: ${describeCause(cause)}. Install effect-regroup again` })
    })
  })

export const packageJson = (): Found => inPackage("its package.json", "package.json")

/** The folder that holds the Python package `regroup`. */
export const pythonFolder = (): Found => Either.map(inPackage("its Python package", "python/regroup"), dirname)

/** The folder whose `sitecustomize` starts the probe in each Python that has it on `PYTHONPATH`. */
export const pythonBootFolder = (): Found => inPackage("its Python package", "python/regroup/_boot")

/** The URL of the loader with which Node runs a TypeScript worker. */
export const typeScriptLoader = (): Found =>
  Either.map(resolve("its TypeScript loader", "tsx"), (file) => pathToFileURL(file).href)

/** The report's script, bundled with its chart library, and its style sheet. */
export const pageFiles = (): Found<{ readonly script: string; readonly style: string }> =>
  Either.all({
    script: inPackage("the report's script", "dist/page/main.js"),
    style: inPackage("the report's style sheet", "dist/page/style.css")
  })

export const stallPreload = (): Found => inPackage("the part of chaos that stalls a disk", "dist/cli/stall.cjs")

export const demoWorker = (): Found => inPackage("the demo's worker", "dist/cli/demo-worker.js")

/**
 * The URL of src/standby.ts in this very copy of the built library. A worker that has Regroup bundled into it has
 * none, and needs none: it would not use the modules that a standby loads in advance.
 */
export const standbyModule = (): string | undefined => {
  const url = import.meta.url ?? ""
  if (url.endsWith("/dist/layers/platform/assets.js")) return new URL("../../standby.js", url).href
  // `effect-regroup/v4` is a bundle with a standby of its own.
  return /\/dist\/v4\/regroup-\w+\.js$/.test(url) ? new URL("standby.js", url).href : undefined
}
