import { Writable } from "node:stream"
import * as fc from "effect/FastCheck"
import { afterEach, beforeEach, describe, expect, it, vi } from "vitest"
import { Cursor, Feed, Sink } from "../../src/layers/worker-group/output/console.js"

beforeEach(() => void vi.useFakeTimers({ toFake: ["setTimeout", "clearTimeout", "setImmediate", "performance"] }))
afterEach(() => void vi.useRealTimers())

const screen = (prefixes: Array<string>) => {
  let shown = ""
  const stream = new Writable({
    write: (chunk, _encoding, done) => {
      shown += chunk
      done()
    }
  })
  const [sink, cursor] = [Sink.of(stream), new Cursor()]
  const feeds = prefixes.map((prefix) => new Feed(sink, cursor, prefix, () => {}))
  /** Writes, lets time pass, and gives all that has been shown. */
  return (rank: number, text: string, millis = 0) => {
    feeds[rank]?.write(text)
    vi.advanceTimersByTime(millis)
    return shown
  }
}

describe("the console", () => {
  it("tears no line that is finished within two seconds", () => {
    const piece = fc.record({ rank: fc.nat(2), text: fc.stringMatching(/^[ab\n]{1,6}$/), millis: fc.nat(90) })
    fc.assert(
      fc.property(fc.array(piece, { maxLength: 20 }), (pieces) => {
        const write = screen(["0:", "1:", "2:"])
        for (const { millis, rank, text } of pieces) write(rank, text, millis)
        const lines = [0, 1, 2].map((rank) => write(rank, "\n"))[2]?.split("\n") ?? []
        for (const rank of [0, 1, 2]) {
          const written = pieces.flatMap((piece) => (piece.rank === rank ? piece.text : [])).join("")
          const shown = lines.filter((line) => line.startsWith(`${rank}:`)).map((line) => line.slice(2))
          expect(shown).toEqual(written.split("\n"))
        }
      }),
      { seed: 7, numRuns: 500 }
    )
  })

  it("shows a prompt, and breaks its line only when another rank has waited long enough", () => {
    const write = screen(["", ""])
    expect(write(0, "(Pdb) ", 60)).toBe("(Pdb) ")
    expect(write(1, "hello\n", 1000)).toBe("(Pdb) ")
    expect(write(1, "", 1000)).toBe("(Pdb) \nhello\n")
  })

  it("redraws a progress bar with its prefix, and holds no line up for it", () => {
    const write = screen(["0:", "1:"])
    write(0, "\r10%", 60)
    write(0, "\r20%", 60)
    expect(write(1, "hello\r\n")).toBe("\r0:10%\r0:20%\n1:hello\r\n")
  })

  it("waits for a slow reader, skips output for one that has stalled, and says so", async () => {
    const pending: Array<() => void> = []
    let last = ""
    const stream = new Writable({
      write: (chunk, _encoding, done) => {
        last = `${chunk}`
        pending.push(done)
      }
    })
    const sink = Sink.of(stream)
    while (!sink.full) sink.write("x".repeat(65536))
    const resume = vi.fn()
    sink.whenReady(resume)
    vi.advanceTimersByTime(4000)
    expect(resume).not.toHaveBeenCalled()
    vi.advanceTimersByTime(1000)
    expect(resume).toHaveBeenCalledOnce()
    expect(sink.write("lost")).toBe(false)
    expect(stream.writableLength).toBeLessThan(5 << 20)
    while (pending.length > 0) await pending.shift()?.()
    expect(last).toContain("output was skipped")
    expect(sink.write("shown")).toBe(true)
  })
})
