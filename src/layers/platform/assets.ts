import { accessSync } from "node:fs"
import Module from "node:module"
import { dirname, join } from "node:path"
import { pathToFileURL } from "node:url"
import * as Data from "effect/Data"
import * as Either from "effect/Either"
import * as Schema from "effect/Schema"
import { describeCause, readText } from "./files.js"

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

/** A bundle in CommonJS has no `import.meta.url`. */
const thisFile = () => import.meta.url ?? __filename

const resolve = (asset: string, specifier: string, from: string, remedy: string): Found =>
  Either.try({
    try: () => Module.createRequire(from).resolve(specifier),
    catch: () => new MissingAssetError({ asset, reason: `Node cannot resolve ${specifier}. ${remedy}` })
  })

const findManifest = (asset: string): Found =>
  resolve(
    asset,
    "effect-regroup/package.json",
    thisFile(),
    "A bundled application needs effect-regroup installed in a node_modules above it"
  )

const reinstall = "Install Regroup again, from its tarball or its wheel"

const existing = (asset: string, file: string): Found =>
  Either.try({
    try: () => {
      accessSync(file)
      return file
    },
    catch: (cause) => new MissingAssetError({ asset, reason: `${file}: ${describeCause(cause)}. ${reinstall}` })
  })

const inPackage = (asset: string, path: string): Found =>
  Either.flatMap(findManifest(asset), (manifest) => existing(asset, join(dirname(manifest), path)))

const decodeManifest = Schema.decodeSync(Schema.parseJson(Schema.Struct({ version: Schema.String })))

export const packageVersion = (): Found =>
  Either.map(findManifest("its package.json"), (file) => decodeManifest(readText(file)).version)

/** A path in the Python package `regroup`. package.json says where that is, since the wheel has it elsewhere. */
const inPython = (path: string): Found => {
  const asset = "its Python package"
  return findManifest(asset).pipe(
    Either.flatMap((manifest) => resolve(asset, "#python", manifest, reinstall)),
    Either.flatMap((file) => existing(asset, join(dirname(file), path)))
  )
}

/** The folder that holds the Python package. */
export const pythonFolder = (): Found => inPython("..")

/** The folder whose `sitecustomize` starts the probe in each Python that has it on `PYTHONPATH`. */
export const pythonBootFolder = (): Found => inPython("_boot")

/** The folder whose `torchrun` is Regroup, for `regroup wrap`. */
export const torchrunFolder = (): Found => inPackage("its stand-in for torchrun", "dist/cli/wrap")

/** The URL of the loader with which Node runs a TypeScript worker. The wheel has none, so the worker's own will do. */
export const typeScriptLoader = (worker: string): Found => {
  const from = (file: string) => resolve("its TypeScript loader", "tsx", file, "Install it in the worker's project")
  return Either.map(
    Either.orElse(from(thisFile()), () => from(worker)),
    (file) => pathToFileURL(file).href
  )
}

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
