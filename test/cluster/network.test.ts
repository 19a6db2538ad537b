import { expect, it } from "vitest"
import { network } from "./network.js"

it("gives hosts that reach each other by name until one is cut off", async () => {
  const [a, b] = network(["a", "b"])
  const server = `require("net").createServer((s) => s.end(require("os").hostname())).listen(7000, () => console.log("up"))`
  await a.start(process.execPath, ["-e", server]).waitFor(/up/)
  const client = `require("net").connect(7000, "a").setTimeout(1000, () => process.exit(3)).pipe(process.stdout)`
  const call = () => b.start(process.execPath, ["-e", client]).finished
  expect((await call()).stdout).toBe("a")
  a.cut()
  expect((await call()).stdout).toBe("")
  a.heal()
  expect((await call()).stdout).toBe("a")
})
