import * as FastCheck from "effect/FastCheck"
import { describe, expect, it } from "vitest"
import { placeIn } from "../../src/errors/frames.js"
import { shorten } from "../../src/errors/shorten.js"
import { ofException } from "../../src/layers/watchdog/rules/blame/evidence.js"

const own = (name: string, line = 7) => `  File "/home/me/train.py", line ${line}, in ${name}\n    ${name}()\n`
const theirs = (name: string) => `  File "/env/site-packages/package/a.py", line 1, in ${name}\n    ${name}()\n`
const trace = (frames: string, words: string) => `Traceback (most recent call last):\n${frames}${words}\n`
const because = "\nThe above exception was the direct cause of the following exception:\n\n"
const lostPeer = "RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer"

const weigh = (summary: string, traceback: string, rank = 0) => {
  const { casualty, error } = ofException({ rank, host: "here" }, { summary, traceback }, 1)
  return { casualty, headline: error.message.replace(/^.*? failed with /, "") }
}

describe("the innermost error", () => {
  const inLoader = trace(theirs("loop") + own("read", 41), "OSError: a short read")

  it("is found through a pin-memory thread and a loader's worker", () => {
    const worker = trace(theirs("pin"), `OSError: Caught OSError in DataLoader worker process 2.\nOriginal ${inLoader}`)
    const summary = "OSError: Caught OSError in pin memory thread for device 0."
    expect(weigh(summary, trace(own("main"), `${summary}\nOriginal ${worker}`)).headline).toBe(
      "OSError: a short read (at train.py:41, read, in DataLoader worker process 2)"
    )
  })

  it("is found where a subclass of KeyError shows it as a literal", () => {
    const literal = `Caught Missing in DataLoader worker process 0.\nOriginal ${inLoader}`.replaceAll("\n", "\\n")
    const summary = `Missing: '${literal}'`
    expect(weigh(summary, trace(own("main"), summary)).headline).toMatch(/^OSError: a short read \(at train.py:41/)
  })

  it("is found in the report of an inner launcher", () => {
    const report = `=====\nRoot Cause:\n[0]:\n  rank      : 1\n  traceback : ${inLoader.replaceAll("\n", "\n  ")}\n=====`
    expect(weigh("ChildFailedError:", trace(theirs("run"), `ChildFailedError: \n${report}`)).headline).toBe(
      "OSError: a short read (at train.py:41, read)"
    )
  })

  it("is the user's, where a package raises its own for it", () => {
    const summary = "datasets.DatasetGenerationError: An error occurred"
    const outer = trace(own("main") + theirs("prepare"), summary)
    expect(weigh(summary, inLoader + because + outer).headline).toBe("OSError: a short read (at train.py:41, read)")
    const internal = trace(theirs("fetch"), "KeyError: 'etag'")
    expect(weigh(summary, internal + because + outer).headline).toBe(`${summary} (at train.py:7, main)`)
  })

  it("is a casualty only if every exception of a group is", () => {
    const group = (...members: ReadonlyArray<string>) => {
      const boxed = members.map((text, index) => {
        const title = `${index === 0 ? "  +-" : "    "}+---------------- ${index + 1} ----------------\n`
        return title + text.replace(/^(?=.)/gm, "    | ")
      })
      return `  | ExceptionGroup: tasks (${members.length} sub-exceptions)\n${boxed.join("")}    +${"-".repeat(36)}\n`
    }
    const lost = trace(own("step"), lostPeer)
    expect(weigh("ExceptionGroup: tasks", group(lost, lost)).casualty).toBe(true)
    expect(weigh("ExceptionGroup: tasks", group(lost, inLoader))).toEqual({
      casualty: false,
      headline: "OSError: a short read (at train.py:41, read, in an exception group)"
    })
  })

  it("of a distributed checkpoint is each failed rank's own, and makes casualties of the rest", () => {
    const share = (rank: number, words: string) => trace(own("write"), words).replace(":\n", `: (RANK ${rank})\n`)
    const summary = "CheckpointException: CheckpointException ranks:dict_keys([1, 2])"
    const traceback = trace(own("main"), summary) + share(1, "OSError: full") + share(2, "OSError: stale")
    expect([0, 1, 2].map((rank) => weigh(summary, traceback, rank))).toMatchObject([
      { casualty: true },
      { casualty: false, headline: expect.stringMatching(/^OSError: full/) },
      { casualty: false, headline: expect.stringMatching(/^OSError: stale/) }
    ])
  })
})

describe("a cut", () => {
  const padding = FastCheck.nat(60).map((count) => theirs("call").repeat(count))

  it("keeps the user's innermost line of each traceback, and the errors' words", () => {
    FastCheck.assert(
      FastCheck.property(FastCheck.array(padding, { minLength: 4, maxLength: 4 }), FastCheck.nat(50), (pads, more) => {
        const [a, b, c, d] = pads
        const inner = trace(a + own("read", 41) + b, `OSError: short${"\nadvice".repeat(more)}`)
        const text = trace(c + own("main") + d, `OSError: Caught\nOriginal ${inner}`)
        const lines = shorten(text.trimEnd().split("\n"), 24, "OSError: short")
        expect(lines.length).toBeLessThanOrEqual(24)
        expect(lines.join("\n")).toMatch(
          /in main\n {4}main\(\).*OSError: Caught.*in read\n {4}read\(\).*OSError: short/s
        )
      }),
      { seed: 1 }
    )
  })

  it("keeps the user's line where the innermost call comes first", () => {
    const dump = ["Current thread 0x1 (most recent call first):", ...Array(30).fill(`  File "<frozen a>", line 1 in b`)]
    const fatal = dump.toSpliced(20, 0, `  File "/home/me/train.py", line 9 in step`)
    expect(placeIn(shorten(fatal, 10).join("\n"))).toBe("train.py:9, step")
    const stack = ["Error: bad", ...Array(30).fill("    at run (/app/node_modules/a/b.js:1:1)")]
    const thrown = shorten(stack.toSpliced(20, 0, "    at step (/app/train.js:9:3)"), 10)
    expect([thrown[0], placeIn(thrown.join("\n"))]).toEqual(["Error: bad", "train.js:9, step"])
  })
})
