/**
 * What worked with a release still works. Each folder of test/fixtures/releases is one release, as scripts/freeze.ts
 * stored it. When a test here fails, mend the code: a stored release is never edited.
 */
import { cpSync, existsSync, readdirSync, readFileSync } from "node:fs"
import { join } from "node:path"
import { describe, expect, it } from "vitest"
import { decodeEvent } from "../../src/layers/journal/decode.js"
import { JobEvent } from "../../src/services/Journal.js"
import { expectToCompile, expectToRun, readExamples } from "../support/examples.js"
import { readEvents, regroup, root, start, workspace } from "../support/job.js"
import { lacks, python } from "../support/tools.js"
import { listNames } from "./names.js"
import { makeSampleRun } from "./sampleRun.js"

/** A command line of `regroup` or `python`, which is run in a copy of the release's folder. */
interface Job {
  readonly run: string
  readonly needs: Parameters<typeof lacks>[0]
  readonly prints: string
}

const fixtures = join(root, "test/fixtures")

const copyOf = (folder: string) => {
  const cwd = workspace()
  cpSync(folder, cwd, { recursive: true })
  return cwd
}

const releases = readdirSync(join(fixtures, "releases")).map((name) => {
  const folder = join(fixtures, "releases", name)
  const read = (file: string) => JSON.parse(readFileSync(join(folder, file), "utf8"))
  const pages = readdirSync(folder, { recursive: true, encoding: "utf8" }).filter((file) => file.endsWith(".md"))
  const names: Record<string, ReadonlyArray<string>> = read("names.json")
  const jobs: ReadonlyArray<Job> = read("jobs.json")
  return { name, folder, names, jobs, examples: readExamples(folder, pages) }
})

it.for(Object.entries(listNames))("no release has lost a name: %s", async ([kind, list], { skip }) => {
  skip(kind === "python" && lacks("python"))
  const released = releases.flatMap(({ names }) => names[kind] ?? [])
  expect(released).not.toEqual([])
  const present = new Set(await list(root))
  expect(released.filter((name) => !present.has(name))).toEqual([])
})

describe.for(releases)("the programs of $name", ({ examples, folder, jobs }) => {
  it("compile against the built package", () => expectToCompile(examples))

  it.for(examples.filter(({ runs }) => runs))("$where runs", (example) => expectToRun(example, examples))

  it.for(jobs.map((job) => [job.run, job] as const))("%s", async ([, { needs, prints, run }], { skip }) => {
    skip(lacks(needs))
    const [command, ...args] = run.split(" ")
    const cwd = copyOf(folder)
    const job =
      command === "python"
        ? start(python, args, { cwd, env: { PYTHONPATH: join(root, "python") } })
        : regroup(args, { cwd })
    expect(await job.finished, job.output()).toMatchObject({ code: 0, stdout: expect.stringContaining(prints) })
  })
})

// test/checkpoints/fixture.test.ts shows the status of an old run folder, lists its checkpoints and resumes from it.
it.for(readdirSync(fixtures).filter((name) => name.startsWith("run-")))("a report is made of %s", async (name) => {
  const cwd = copyOf(join(fixtures, name))
  expect(await regroup(["report", "run"], { cwd }).finished).toMatchObject({
    code: 0,
    stderr: "regroup: wrote run/report.html\n"
  })
  const { runId } = JSON.parse(readFileSync(join(cwd, "run/result.json"), "utf8"))
  expect(readFileSync(join(cwd, "run/report.html"), "utf8")).toContain(runId)
})

describe.skipIf(lacks("python"))("the sample run", () => {
  const expectToOpen = async (sample: string) => {
    const cwd = copyOf(sample)
    const command = async (...args: Array<string>) => {
      const finished = await regroup(args, { cwd }).finished
      expect(finished.code, finished.stderr).toBe(0)
      return finished.stdout
    }
    expect(readEvents(join(cwd, "run")).filter((line) => typeof decodeEvent(line) === "string")).toEqual([])
    const stored = JSON.parse(readFileSync(join(cwd, "run/result.json"), "utf8"))
    expect(JSON.parse(await command("status", "--json", "run"))).toMatchObject(stored)
    await command("report", "run")
    expect(await command("--nproc-per-node=2", "--run-dir=run", "train.py", "resume")).toMatch(/^resumed at [1-9]/)
  }

  // The first release has none: test/fixtures/run-v1 stands for it.
  const sampled = releases.filter(({ folder }) => existsSync(join(folder, "sample")))
  for (const { folder, name } of sampled)
    it(`of ${name} is shown and resumed`, () => expectToOpen(join(folder, "sample")))

  it("of today has every released field, and every kind of event for the next release to store", async () => {
    const sample = workspace()
    const fields = await makeSampleRun(root, sample)
    const released = sampled.flatMap(({ folder }) => JSON.parse(readFileSync(join(folder, "fields.json"), "utf8")))
    expect(released.filter((field) => !fields.includes(field))).toEqual([])

    const stored = new Set(readEvents(join(sample, "run")).map(({ _tag }) => _tag))
    const tags = JobEvent.members.map(({ fields }) => String(fields._tag.ast).match(/"(\w+)"/)?.[1])
    // A straggler is found by timing, which a busy machine upsets.
    expect(tags.filter((tag) => !stored.has(tag) && tag !== "Stragglers")).toEqual([])
    await expectToOpen(sample)
  })
})
