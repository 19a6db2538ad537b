// `npm start`: the demo, or with arguments the command.
import { join } from "node:path"
import { pathToFileURL } from "node:url"
import { root, setUp } from "./support/setup.mjs"

setUp()
// npm moves to the package's folder, but the user's paths start from where they stand.
process.chdir(process.env.INIT_CWD ?? ".")
const bin = join(root, "dist/cli/bin.js")
const args = process.argv.slice(2)
// In this very process, so that signals and the exit status need no passing on.
process.argv = [process.execPath, bin, ...(args.length === 0 ? ["demo"] : args)]
await import(pathToFileURL(bin).href)
