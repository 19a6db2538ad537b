// The same exchange as barrier.ts, with nothing but a socket and JSON.
import { connect } from "node:net"

const [path = "", count] = process.argv.slice(2)
const rounds = Number(count)
const socket = connect(path).setEncoding("utf8")
let began = 0

const join = (round: number) =>
  socket.write(
    `${JSON.stringify({ attempt: 0, _tag: "Join", group: "world", round, operation: { _tag: "barrier" } })}\n`
  )

socket.on("data", (line: string) => {
  const { round } = JSON.parse(line)
  if (round === rounds) began = performance.now()
  if (round < 2 * rounds) join(round + 1)
  else {
    console.log((1000 * (performance.now() - began)) / rounds)
    socket.end()
  }
})
join(1)
