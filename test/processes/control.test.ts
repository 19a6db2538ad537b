import { existsSync, statSync, writeFileSync } from "node:fs"
import { dirname, join } from "node:path"
import { describe, expect, it } from "@effect/vitest"
import * as Effect from "effect/Effect"
import * as Option from "effect/Option"
import { until, workspace } from "../support/job.js"
import { lacks } from "../support/tools.js"
import { attemptOf, rawWorker, startGroup } from "./group.js"

describe.skipIf(lacks("python"))("the control socket", () => {
  it.scopedLive("reports an exit after all that the rank said, though a child holds its socket and pipes", () =>
    Effect.gen(function* () {
      const size = 8
      const code = `
link = connect()
if os.fork() == 0: time.sleep(1000)
link.sendall(b"".join(frame("Report", step=step, metrics={}) for step in range(2000)))
os.write(2, b"10%\\r100%\\nlast words")
os._exit(3)`
      const group = yield* startGroup(rawWorker(code), attemptOf(size))
      for (let exits = 0; exits < size; exits++) yield* group.next("Exited")
      for (let rank = 0; rank < size; rank++) {
        const own = group.seen.filter((event) => "rank" in event && event.rank === rank)
        expect(own[0]?._tag).toBe("Started")
        expect(own.filter((event) => event._tag === "Said")).toHaveLength(2001)
        expect(own.at(-1)).toMatchObject({
          _tag: "Exited",
          code: 3,
          lastOutput: "100%\nlast words",
          outOfMemory: false
        })
      }
    })
  )

  it.scopedLive("keeps a dead rank's last words when a message to it fails", () =>
    Effect.gen(function* () {
      const cwd = workspace()
      const code = `
link = connect()
while not os.path.exists("go"): time.sleep(0.01)
link.sendall(frame("Done", result=1))
link.close()
open("closed", "w")`
      const group = yield* startGroup({ ...rawWorker(code), cwd })
      yield* group.next("Hello")
      // Without a turn of the event loop, so that the write comes before the read.
      writeFileSync(join(cwd, "go"), "")
      while (!existsSync(join(cwd, "closed")));
      yield* group.command({ _tag: "Send", ranks: [0], message: { _tag: "StackRequest" } })
      yield* group.next("Exited")
      expect(group.tags()).toEqual(["Started", "Hello", "Done", "Disconnected", "Exited"])
    })
  )

  const faults = {
    "is not JSON": 'b"{oops\\n"',
    "is not a valid message": 'frame("Report", metrics=7)',
    "has no attempt number": `b'{"_tag": "Alive"}\\n'`,
    "nested more than": 'b"[" * 100000 + b"\\n"',
    "longer than": 'b"x" * (65 << 20)'
  }
  it.scopedLive.each(Object.entries(faults))("closes only the connection whose frame: %s", ([reason, bytes]) =>
    Effect.gen(function* () {
      const code = `
good, bad = connect(), connect()
try:
    bad.sendall(${bytes})
    assert bad.recv(1) == b""
except OSError: pass
good.sendall(frame("Ready"))`
      const group = yield* startGroup(rawWorker(code))
      expect(yield* group.next("Exited")).toMatchObject({ code: 0 })
      expect(group.tags()).toEqual(["Started", "Hello", "Hello", "Ready", "Disconnected", "Exited"])
      expect(group.notices).toEqual([expect.stringContaining(reason)])
    })
  )

  it.scopedLive("drops the frames and connections of other attempts and ranks, in a private folder", () =>
    Effect.gen(function* () {
      const code = `
assert connect(attempt=4).recv(1) == b""
assert connect(rank=9).recv(1) == b""
connect().sendall(frame("Ready", attempt=4) + frame("Alive"))
print(os.environ["REGROUP_SOCKET"])`
      const group = yield* startGroup(rawWorker(code), attemptOf(1, 5))
      const exited = yield* group.next("Exited")
      expect(group.tags()).toEqual(["Started", "Hello", "Alive", "Disconnected", "Exited"])
      expect(exited._tag === "Exited" && statSync(dirname(exited.lastOutput)).mode & 0o777).toBe(0o700)
    })
  )

  it.scopedLive("makes a flooding worker wait, and loses none of its messages", () =>
    Effect.gen(function* () {
      const cwd = workspace()
      const code = `
link, sent = connect(), 0
link.settimeout(0.5)
try:
    while sent < 300000:
        link.sendall(frame("Alive") * 100)
        sent += 100
except TimeoutError: pass
print(sent)
open("blocked", "w")`
      const group = yield* startGroup({ ...rawWorker(code), cwd })
      yield* Effect.promise(() => until("the worker to block", () => existsSync(join(cwd, "blocked"))))
      expect(Option.getOrThrow(yield* group.events.size)).toBeLessThan(30_000)
      const exited = yield* group.next("Exited")
      expect(exited).toMatchObject({ lastOutput: `${group.tags().filter((tag) => tag === "Alive").length}` })
    })
  )

  it.scopedLive("gives up on a worker that never reads", () =>
    Effect.gen(function* () {
      const group = yield* startGroup(rawWorker("link = connect()\ntime.sleep(1000)"))
      yield* group.next("Hello")
      const message = { _tag: "Teardown", reason: "x".repeat(8 << 20) } as const
      yield* Effect.repeatN(group.command({ _tag: "Send", ranks: [0], message }), 20)
      yield* group.next("Disconnected")
      yield* Effect.promise(() => until("a warning", () => group.notices[0]?.includes("does not read")))
    })
  )
})
