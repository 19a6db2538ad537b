import { join } from "node:path"
import { expect } from "vitest"
import { words } from "../cli/support.js"
import { readResult, regroup, root, workspace } from "../support/job.js"

export const eager = ["--snapshot-overhead=100%", "--restart-backoff=off"]

/** Runs a script that says where each rank begins and how it ends, as train.py does. */
export const trainer = (script: string, env: NodeJS.ProcessEnv = {}) => {
  const cwd = workspace()
  const begin = (flags: string, args = "") =>
    regroup([...eager, "--warm=on", "--max-restarts=9", ...words(flags), join(root, script), ...words(args)], {
      cwd,
      env: { OMP_NUM_THREADS: "1", ...env }
    })
  const read = ({ code, stderr, stdout }: { code: number | null; stdout: string; stderr: string }) => ({
    code,
    stderr,
    starts: [...stdout.matchAll(/^rank 0 .* begins at (\d+) with (\w+)/gm)].map(([, step, digest]) => ({
      step: Number(step),
      digest
    })),
    ends: [...stdout.matchAll(/^rank \d+ ends with .*/gm)].map(([line]) => line).sort(),
    warnings: stderr.match(/^regroup: warning: .*/gm) ?? []
  })
  const run = async (flags: string, args = "") => read(await begin(flags, args).finished)

  /** The job must really resume, since one that starts from nothing ends with the same weights too. */
  const endsAlike = async (flags: string, args: string, crashes: Array<number>, mostLost = 3, crashFlags = "") => {
    const calm = await run(flags, args)
    const crashed = await run(`${flags} ${crashFlags}`, `${args} --crash-at=${crashes}`)
    expect([calm.code, crashed.code], crashed.stderr).toEqual([0, 0])
    expect(crashed.starts).toHaveLength(crashes.length + 1)
    for (const [n, at] of crashes.entries()) expect(at - crashed.starts[n + 1].step).toBeLessThanOrEqual(mostLost)
    expect(calm.ends.length).toBeGreaterThan(0)
    expect(crashed).toMatchObject({ ends: calm.ends, warnings: [] })
    return crashed
  }
  return { cwd, begin, read, run, endsAlike, result: (runDir: string) => readResult(join(cwd, runDir)) }
}
