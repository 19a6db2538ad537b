// `npm run wheel`: one wheel with the Python package, the supervisor and the Node that runs this. It prints its path.
import { spawnSync } from "node:child_process"
import { createHash } from "node:crypto"
import { existsSync, readdirSync, readFileSync, realpathSync, statSync, writeFileSync } from "node:fs"
import { dirname, join, relative } from "node:path"
import { platformTag } from "./support/platform.mjs"
import { root, setUp, tell } from "./support/setup.mjs"

const maxBytes = 60e6

process.on("uncaughtException", ({ message }) => {
  tell(message)
  process.exit(1)
})
process.chdir(root)
const node = realpathSync(process.execPath)
const tag = `py3-none-${platformTag(spawnSync("ldd", ["-v", node], { encoding: "utf8" }).stdout ?? "", process.arch)}`
// Where the archives of nodejs.org and NodeSource's packages have it.
const licences = ["LICENSE", "share/doc/nodejs/LICENSE"].map((file) => join(dirname(dirname(node)), file))
const nodeLicence = licences.find((file) => existsSync(file) && readFileSync(file, "utf8").startsWith("Node.js is"))
if (nodeLicence === undefined)
  throw new Error(`Node's licence must go into the wheel, and is not at ${licences.join(" or ")}.`)

const { description, name, version } = JSON.parse(readFileSync("package.json", "utf8"))
if (!readFileSync("python/regroup/__init__.py", "utf8").includes(`__version__ = "${version}"`)) {
  throw new Error(`package.json has the version ${version}, and python/regroup/__init__.py has another.`)
}
// The build leaves V8's code cache for this very Node.
setUp()
const { zipSync } = await import("fflate")

const stem = `${name.replaceAll("-", "_")}-${version}`
const info = `${stem}.dist-info`
/** @type {Map<string, { data: Buffer, mode: number }>} */
const files = new Map()
const write = (path, text) => files.set(path, { data: Buffer.from(text), mode: 0o644 })
const copy = (path, source) =>
  files.set(path, { data: readFileSync(source), mode: statSync(source).mode & 0o100 ? 0o755 : 0o644 })
const copyAll = (folder, source, wanted = /./) => {
  const entries = readdirSync(source, { recursive: true, withFileTypes: true }).filter((entry) => entry.isFile())
  for (const file of entries.map((entry) => join(entry.parentPath, entry.name)).sort()) {
    if (wanted.test(file)) copy(join(folder, relative(source, file)), file)
  }
}

// The Python package's folder is the npm package's root too, so there is one copy of it.
copyAll("regroup", "python/regroup", /\.py$|py\.typed$/)
copyAll("regroup/dist/cli", "dist/cli", new RegExp(`(?<!\\.cache)$|${process.version}-${process.arch}\\.cache$`))
copyAll("regroup/dist/page", "dist/page")
copy("regroup/bin/node", node)
const manifest = { name, version, type: "module", exports: { "./package.json": "./package.json" } }
write("regroup/package.json", JSON.stringify({ ...manifest, imports: { "#python": "./__init__.py" } }))

const notices = { LICENSE: "LICENSE", "LICENSE.node": nodeLicence, NOTICES: "dist/NOTICES" }
for (const [file, source] of Object.entries(notices)) copy(`${info}/licenses/${file}`, source)
write(
  `${info}/METADATA`,
  `Metadata-Version: 2.4
Name: ${name}
Version: ${version}
Summary: ${description}
License: Apache-2.0. Node.js ${process.versions.node} and the bundled packages have their own, in licenses/
${Object.keys(notices)
  .map((file) => `License-File: ${file}\n`)
  .join("")}Requires-Python: >=3.9
`
)
write(`${info}/WHEEL`, `Wheel-Version: 1.0\nGenerator: ${name}\nRoot-Is-Purelib: false\nTag: ${tag}\n`)
write(`${info}/entry_points.txt`, "[console_scripts]\nregroup = regroup._command:main\n")
const record = [...files].map(
  ([path, { data }]) => `${path},sha256=${createHash("sha256").update(data).digest("base64url")},${data.length}\n`
)
write(`${info}/RECORD`, `${record.join("")}${info}/RECORD,,\n`)

const unix = (mode) => ({ os: 3, attrs: (0o100000 | mode) * 0x10000 })
const wheel = zipSync(Object.fromEntries([...files].map(([path, { data, mode }]) => [path, [data, unix(mode)]])))
const size = `${(wheel.length / 1e6).toFixed(1)} MB`
if (wheel.length > maxBytes)
  throw new Error(`The wheel would take ${size}, over ${maxBytes / 1e6} MB. Use a smaller Node.`)
const path = join(root, `${stem}-${tag}.whl`)
writeFileSync(path, wheel)
tell(`${size}, with Node ${process.version}:`)
console.log(path)
