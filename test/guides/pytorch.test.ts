/**
 * Follows docs/guide-pytorch.md: saves its script, and runs its `sh` blocks in order in one folder.
 *
 * - The `text` block after a command is what the reader will see. Its lines must come in order, and `…` is any text.
 * - The blocks that install are marked `sh no-run`.
 */
import { readFileSync, symlinkSync } from "node:fs"
import { delimiter, join } from "node:path"
import { expect, it } from "vitest"
import { bin, root, start, workspace } from "../support/job.js"
import { lacks } from "../support/tools.js"

const page = readFileSync(join(root, "docs/guide-pytorch.md"), "utf8")
const [, script] = /^```python\n(.*?)^```$/ms.exec(page) ?? []
const steps = [...page.matchAll(/^```sh\n(.*?)^```$(?:\n\n```text\n(.*?)\n```$)?/gms)]

const patternOf = (shown: string) => {
  const lines = shown.split("\n").map((line) =>
    line
      .replace(/[$()*+.?[\\\]^{|}]/g, "\\$&")
      .replace(/ +/g, " +")
      .replaceAll("…", ".*")
  )
  return new RegExp(`^${lines.join("\\n(?:.*\\n)*?")}$`, "m")
}

it.skipIf(lacks("torch"))("each command of the PyTorch guide prints what the page shows", async () => {
  const [cwd, commands] = [workspace({ "train.py": script }), workspace()]
  symlinkSync(bin, join(commands, "regroup"))
  const env = { PATH: commands + delimiter + process.env.PATH, NO_COLOR: "1" }

  expect(steps.length).toBeGreaterThan(3)
  for (const [, command, shown] of steps) {
    expect(shown, `the page shows no output for ${command}`).toBeDefined()
    const { code, stdout } = await start("sh", ["-c", `exec 2>&1; exec ${command}`], { cwd, env }).finished
    expect(code, command + stdout).toBe(0)
    expect(stdout, command).toMatch(patternOf(shown))
  }
})
