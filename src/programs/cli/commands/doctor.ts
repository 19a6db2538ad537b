import * as Console from "effect/Console"
import * as Effect from "effect/Effect"
import { type Paint, paintFor, safeLine } from "../../views/terminal.js"
import type { Main } from "../commands.js"
import { examineDevices } from "../doctor/devices.js"
import { about, type Finding } from "../doctor/finding.js"
import { examineAddress, examineEtcd, examinePorts } from "../doctor/network.js"
import { examinePython } from "../doctor/python.js"
import { CommandFailed } from "../exit.js"
import { chooseFlags } from "../run/sources.js"
import { split } from "../run/split.js"
import { chooseTopology, readConf } from "../run/topology.js"
import { untilSignalled } from "../signals.js"
import { version } from "../version.js"

const usage = `Usage: regroup doctor [options]

Says what a job would find here (Python, PyTorch, devices, ports, address, etcd) and what to fix.
It takes the options of regroup run, and starts no worker. The exit status is 1 if there is a problem.`

const styles = { ok: "green", note: "yellow", problem: "red" } as const

const render = ({ fix, found, level, topic }: Finding, paint: Paint) =>
  `${paint(styles[level], level.padEnd(8))} ${topic.padEnd(8)} ${safeLine(found, 400)}${fix === undefined ? "" : `\n${" ".repeat(18)}${safeLine(fix)}`}`

export const main: Main = Effect.fnUntraced(function* (args) {
  const { given } = yield* split(args)
  if (given.has("help")) return yield* Console.log(usage)
  const { flags } = yield* chooseFlags(given, process.env)
  const topology = yield* chooseTopology(flags)
  const conf = yield* readConf(flags)
  const examined = yield* Effect.all(
    [
      examinePython,
      examineDevices(flags),
      examinePorts(topology),
      examineAddress(flags, topology),
      examineEtcd(topology, conf)
    ],
    { concurrency: "unbounded" }
  )
  const findings = [about("Regroup").ok(`${version()} on Node ${process.version}`), ...examined.flat()]
  yield* Console.log(findings.map((finding) => render(finding, paintFor(process.stdout))).join("\n"))
  if (findings.some(({ level }) => level === "problem")) return yield* new CommandFailed({ status: 1 })
}, untilSignalled)
