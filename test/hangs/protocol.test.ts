import { readFileSync } from "node:fs"
import { join } from "node:path"
import { expect, it } from "vitest"
import { SupervisorMessage, WorkerMessage } from "../../src/services/Protocol.js"
import { readEvents, regroup, root, workspace } from "../support/job.js"
import { lacks, python } from "../support/tools.js"

const page = readFileSync(join(root, "docs/protocol.md"), "utf8")

it("documents every message, with its fields", () => {
  const missing = [...WorkerMessage.members, ...SupervisorMessage.members].flatMap(({ fields, ast }) => {
    const { _tag, ...rest } = fields
    const tag = /_tag: "(\w+)"/.exec(String(ast))?.[1]
    const names = Object.keys(rest).join(", ")
    const shape = names === "" ? `\`${tag}\`` : `\`${tag} {${names}}\``
    return page.replaceAll("?", "").includes(shape) ? [] : [shape]
  })
  expect(missing).toEqual([])
})

it.skipIf(lacks("python"))("runs the page's example, with no probe beside it", async () => {
  const cwd = workspace({ "worker.py": /```python\n([\s\S]*?)```/.exec(page)?.[1] ?? "" })
  const args = ["--nproc-per-node=2", "--run-dir=run", "--no-python", python, "-I", "worker.py"]
  const { code, stdout } = await regroup(args, { cwd }).finished
  expect([code, stdout.match(/Release/g)?.length]).toEqual([0, 2])
  expect(readEvents(join(cwd, "run")).filter(({ _tag }) => _tag === "Reported")).toHaveLength(2)
})
