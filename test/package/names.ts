/**
 * Lists the public names of a built package, one a line, by using it from outside. scripts/freeze.ts stores a release's
 * lists, and releases.test.ts looks for each stored line in the lists of the working tree.
 */
import { execFile, spawn } from "node:child_process"
import { once } from "node:events"
import { mkdirSync, mkdtempSync, readFileSync, rmSync, symlinkSync } from "node:fs"
import { copyFile } from "node:fs/promises"
import { tmpdir } from "node:os"
import { join } from "node:path"
import { fileURLToPath } from "node:url"
import { promisify } from "node:util"
import { API, ModuleKind, SymbolFlags, type Symbol as TsSymbol, type Type } from "typescript/sync"
import { python } from "../support/tools.js"

type List = (packageFolder: string) => Promise<ReadonlyArray<string>>

const probe = (name: string) => fileURLToPath(new URL(`probes/${name}`, import.meta.url))
const manifestOf = (folder: string) => JSON.parse(readFileSync(join(folder, "package.json"), "utf8"))
const binOf = (folder: string) => join(folder, manifestOf(folder).bin.regroup)

/** No variable of the caller's may change what is listed. */
const env = { PATH: process.env.PATH }
const output = async (command: string, args: ReadonlyArray<string>, cwd?: string) =>
  (await promisify(execFile)(command, args, { cwd, env })).stdout

/** Lends a user's project that depends on the package, and holds one of the probes as `main.mjs`. */
const inProject = async <A>(folder: string, main: string, use: (cwd: string) => Promise<A>) => {
  const cwd = mkdtempSync(join(tmpdir(), "regroup-test-"))
  try {
    mkdirSync(join(cwd, "node_modules"))
    symlinkSync(folder, join(cwd, "node_modules/effect-regroup"))
    symlinkSync(join(folder, "node_modules/effect"), join(cwd, "node_modules/effect"))
    await copyFile(probe(main), join(cwd, "main.mjs"))
    return await use(cwd)
  } finally {
    rmSync(cwd, { recursive: true, force: true })
  }
}

/** Members that docs/layers.md keeps for Regroup's own layers. Those that a release has stored stay promised. */
const unpromised = new Set(
  [
    "Attempt.confirm",
    "Attempt.serveTorchStore",
    "Journal.lastCheckpoint",
    "Journal.lastWorldSize",
    "Rendezvous.channels",
    "Rendezvous.speaksOf",
    "Watchdog.finish"
  ].map((name) => `effect-regroup: ${name} member`)
)

/** Each entry's values and types, with the members of its namespaces, types and services. */
const exports: List = async (folder) => {
  const entries = Object.entries<{ types?: string }>(manifestOf(folder).exports).flatMap(([entry, { types }]) =>
    types === undefined ? [] : [{ name: join("effect-regroup", entry), file: join(folder, types) }]
  )
  const api = new API({ cwd: folder })
  const files = entries.map(({ file }) => file)
  const program = api.createProgram(files, { module: ModuleKind.NodeNext, strict: true, types: ["node"] })
  const { checker } = program.getProject()

  const membersOf = (name: string, type: Type | undefined) =>
    (type ? checker.getPropertiesOfType(type) : [])
      // What comes from Effect or from JavaScript itself is not this package's to keep.
      .filter(({ declarations }) => declarations.some(({ path }) => !path.includes("/node_modules/")))
      .filter((member) => /^_?[a-z]/i.test(member.name))
      .map((member) => `${name}.${member.name} member`)
      .filter((line) => !unpromised.has(line))

  const exportsOf = (prefix: string, module: TsSymbol): ReadonlyArray<string> =>
    checker.getExportsOfModule(module).flatMap((exported) => {
      const symbol = exported.flags & SymbolFlags.Alias ? checker.getAliasedSymbol(exported) : exported
      const name = prefix + exported.name
      if (symbol.flags & SymbolFlags.ValueModule) return exportsOf(`${name}.`, symbol)
      const value = symbol.flags & SymbolFlags.Value ? checker.getTypeOfSymbol(symbol) : undefined
      const type = symbol.flags & SymbolFlags.Type ? checker.getDeclaredTypeOfSymbol(symbol) : undefined
      return [
        ...(value ? [`${name} value`, ...membersOf(name, checker.getTypeOfPropertyOfType(value, "Service"))] : []),
        ...(type ? [`${name} type`, ...membersOf(name, type)] : [])
      ]
    })

  try {
    return entries.flatMap(({ file, name }) =>
      exportsOf(`${name}: `, checker.getSymbolAtLocation(program.getSourceFile(file)))
    )
  } finally {
    api.close()
  }
}

/** Without site-packages, so that nothing waits for torch. */
const pythonNames: List = async (folder) =>
  (await output(python, ["-BS", probe("signatures.py"), join(folder, "python")])).trim().split("\n")

/** Each command and flag that the help shows, and whether the flag takes a value. */
const commands = async (folder: string, words: ReadonlyArray<string> = []): Promise<ReadonlyArray<string>> => {
  const help = await output(process.execPath, [binOf(folder), ...words, "--help"])
  const command = ["regroup", ...words].join(" ")
  const flags = [...help.matchAll(/^ {2}(?:(-\w), )?(--[\w-]+)( \S)?/gm)].flatMap(([, short, long, value]) =>
    [long, ...(short ? [short] : [])].map((flag) => `${command} ${flag}${value ? " VALUE" : ""}`)
  )
  // The help of `regroup run` is that of `regroup`, with its list of commands.
  const listed = words[0] === "run" ? "" : (/^Commands:\n((?: .*\n)+)/m.exec(help)?.[1] ?? "")
  const children = [...listed.matchAll(/^ {2}(\S+)/gm)].map(([, name]) => commands(folder, [...words, name]))
  return [command, ...flags, ...(await Promise.all(children)).flat()]
}

/** The variables that the command and `launch` look for, and those that a worker is given. */
const variables: List = (folder) =>
  inProject(folder, "launch.mjs", async (cwd) => {
    const watched = (...args: Array<string>) => output(process.execPath, ["--import", probe("reads.mjs"), ...args], cwd)
    const [command, library] = await Promise.all([watched(binOf(folder), "--no-python", "env"), watched("main.mjs")])
    const found = (label: string, text: string, pattern: RegExp) =>
      [...text.matchAll(pattern)].map(([, name]) => `${label} ${name}`)
    const reads = /^reads ((?:REGROUP|PET|TORCH)\w*)$/gm
    return [
      ...found("regroup reads", command, reads),
      ...found("launch reads", library, reads),
      // The name of the job's marker is new each time, and the store's variable is for the probe alone.
      ...found("a worker gets", command, /^(?!REGROUP_JOB_|REGROUP_TORCH_STORE=|PATH=)(\w+)=/gm)
    ]
  })

/** The routes that answer, the fields of their JSON, and each metric's type and labels. */
const served: List = (folder) =>
  inProject(folder, "eventful.mjs", async (cwd) => {
    const flags = ["--nproc-per-node=2", "--max-restarts=1", "--hang-warn=0.1", "--metrics-port=0", "--run-dir=run"]
    const job = spawn(process.execPath, [binOf(folder), ...flags, "--warm=off", "main.mjs"], { cwd, env })
    const closed = once(job, "close")
    try {
      const origin = await new Promise<string>((resolve, reject) => {
        let text = ""
        const read = (chunk: Buffer) => {
          text += chunk
          const origin = /http:\/\/127\.0\.0\.1:\d+/.exec(text)?.[0]
          if (origin && text.includes("all has happened")) resolve(origin)
        }
        job.stdout.on("data", read)
        job.stderr.on("data", read)
        job.on("close", () => reject(new Error(`The job ended early:\n${text}`)))
      })
      const lines: Array<string> = []
      for (const route of ["/metrics", "/health", "/healthz"]) {
        const response = await fetch(origin + route)
        const body = await response.text()
        const parts = response.headers.get("content-type")?.startsWith("application/json")
          ? Object.keys(JSON.parse(body))
          : [...body.matchAll(/^# TYPE (.*)|^(\w+\{\w+)=/gm)].map(([, typed, labelled]) => typed ?? `${labelled}}`)
        if (response.ok) lines.push(`GET ${route}`, ...parts.map((part) => `GET ${route}: ${part}`))
      }
      return lines
    } finally {
      job.kill("SIGKILL")
      await closed
    }
  })

export const listNames = { exports, python: pythonNames, commands, variables, served } satisfies Record<string, List>
