// Loaded into the supervisor. It lists each change to the checkpoint folder, and kills at the one numbered KILL_AT.
import { appendFileSync, readFileSync, writeFileSync } from "node:fs"
import fs from "node:fs/promises"
import { syncBuiltinESMExports } from "node:module"
import { relative } from "node:path"

const { KILL_AT, KILL_RANK, KILL_RUN, KILL_VICTIM } = process.env
writeFileSync("supervisor.pid", `${process.pid}`)
writeFileSync("operations", "")

let count = 0
for (const name of ["mkdir", "writeFile", "appendFile", "open", "rename", "rm"]) {
  const real = fs[name]
  fs[name] = (path, ...rest) => {
    if (!`${path}`.includes("run/checkpoints")) return real(path, ...rest)
    appendFileSync("operations", `${name === "open" ? "sync" : name} ${relative("run", path)}\n`)
    if (`${count++}` === KILL_AT) {
      const supervisor = KILL_VICTIM === "supervisor"
      // A write is cut off half way.
      if (supervisor && name.endsWith("File")) {
        const half = rest[0].slice(0, rest[0].length / 2)
        writeFileSync(path, half, { flag: name === "appendFile" ? "a" : "w" })
      }
      const pid = supervisor ? process.pid : Number(readFileSync(`rank-${KILL_RANK}.pid`, "utf8"))
      try {
        process.kill(pid, 0)
        appendFileSync("ledger", `killed ${KILL_RUN}\n`)
        process.kill(pid, "SIGKILL")
      } catch {
        // The writer has already finished, so this does not count as a kill.
      }
    }
    return real(path, ...rest)
  }
}
syncBuiltinESMExports()
