// For `node --import`: prints the name of each variable that the process looks for, when it exits.
import { writeSync } from "node:fs"

const names = new Set()
const noted = (trap) => (env, name) => {
  names.add(String(name))
  return trap(env, name)
}
process.env = new Proxy(process.env, {
  get: noted(Reflect.get),
  has: noted(Reflect.has),
  set: (env, name, value) => Reflect.set(env, name, value)
})
process.on("exit", () => writeSync(1, [...names].map((name) => `reads ${name}\n`).join("")))
