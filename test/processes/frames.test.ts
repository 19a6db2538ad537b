import * as Either from "effect/Either"
import * as fc from "effect/FastCheck"
import { describe, expect, it } from "vitest"
import { frameParser, maxFrameDepth, toWritten } from "../../src/layers/platform/frames.js"
import { frameCodec } from "../../src/layers/worker/codec.js"
import { WorkerMessage } from "../../src/services/Protocol.js"

const seeded = { seed: 20240, numRuns: 500 }
const cuts = fc.array(fc.integer({ min: 1, max: 40 }), { minLength: 1 })

/** Feeds the bytes in pieces of these sizes, and spoils each piece afterwards, as a reused buffer would. */
const parse = (bytes: Buffer, sizes: Array<number> = [bytes.length], maxBytes?: number) => {
  const frames: Array<unknown> = []
  const push = frameParser((frame) => void frames.push(frame), maxBytes)
  let fault: string | undefined
  for (let at = 0, piece = 0; at < bytes.length; piece++) {
    const chunk = Buffer.from(bytes.subarray(at, at + (sizes[piece % sizes.length] ?? 1)))
    at += chunk.length
    fault = push(chunk)
    chunk.fill(0)
  }
  return { frames, fault }
}

describe("the frame parser", () => {
  it("gives back what was sent, however the bytes are cut", () => {
    const value = fc.oneof(fc.jsonValue({ maxDepth: 4 }), fc.fullUnicodeString())
    fc.assert(
      fc.property(fc.array(value), cuts, fc.constantFrom("\n", "\r\n", "\n\n"), (values, sizes, end) => {
        const lines = values.map((value) => JSON.stringify(value))
        const parsed = parse(Buffer.from(lines.map((line) => line + end).join("")), sizes)
        expect(parsed).toEqual({ frames: lines.map((line) => JSON.parse(line)), fault: undefined })
      }),
      seeded
    )
  })

  it("gives back a frame's raw bytes, however they are cut", () => {
    const frame = fc.oneof(fc.record({ bytes: fc.uint8Array({ maxLength: 100 }) }), fc.record({ text: fc.string() }))
    fc.assert(
      fc.property(fc.array(frame), cuts, (frames, sizes) => {
        const written = frames.flatMap<string | Uint8Array>(toWritten).map((part) => Buffer.from(part))
        const right = frames.map((sent) => ("bytes" in sent ? { bytes: Buffer.from(sent.bytes) } : sent))
        expect(parse(Buffer.concat(written), sizes)).toMatchObject({ frames: right, fault: undefined })
      }),
      seeded
    )
  })

  it.each(["-1", "1.5", '"1"', "101"])("refuses %s as a count of raw bytes", (count) => {
    expect(parse(Buffer.from(`{"bytesFollow":${count}}\n`), [5], 100).fault).toMatch(/bad bytesFollow|longer than 100/)
  })

  it("never throws on noise, and judges it the same however it is cut", () => {
    const token = fc.oneof(
      fc.constantFrom("\n", "{}\n", "[", "]", '"', "\\", "1", ","),
      fc.uint8Array({ maxLength: 3 })
    )
    fc.assert(
      fc.property(fc.array(token, { maxLength: 60 }), cuts, (tokens, sizes) => {
        const bytes = Buffer.concat(tokens.map((token) => Buffer.from(token)))
        expect(parse(bytes, sizes, 16)).toEqual(parse(bytes, [bytes.length], 16))
      }),
      seeded
    )
  })

  it("takes a frame at the size limit, and refuses a longer one before it ends", () => {
    expect(parse(Buffer.from('"12345678"\n'), [3], 10)).toEqual({ frames: ["12345678"], fault: undefined })
    expect(parse(Buffer.from('1\n"1234567890'), [3], 10)).toEqual({
      frames: [1],
      fault: "a frame is longer than 10 bytes"
    })
  })

  it("counts nesting, but not brackets in strings", () => {
    const text = fc.stringOf(fc.constantFrom("[", "{", "]", '"', "\\"), { maxLength: 300 })
    fc.assert(
      fc.property(text, fc.integer({ min: -2, max: 2 }), (noise, beyond) => {
        const inner = maxFrameDepth + beyond - 1
        const line = `[${JSON.stringify(noise)},${"[".repeat(inner)}${"]".repeat(inner)}]\n`
        expect(parse(Buffer.from(line)).fault).toBe(beyond > 0 ? "a frame is nested more than 128 deep" : undefined)
      }),
      seeded
    )
  })
})

describe("the frame codec", () => {
  const codec = frameCodec(WorkerMessage)

  it("carries a message and its attempt", () => {
    const message = { _tag: "Report", step: 3, metrics: { loss: Number.NaN } } as const
    expect(codec.decode(JSON.parse(codec.encode(message, 7)))).toEqual(Either.right({ attempt: 7, message }))
  })

  it("answers any JSON with a message or a short reason", () => {
    const field = fc.constantFrom("rank", "error", "metrics", "step", "operation", "result", "__proto__")
    const tag = fc.oneof(fc.constantFrom("Hello", "Fail", "Report", "Join", "Done", "constructor"), fc.jsonValue())
    const frame = fc
      .tuple(tag, fc.dictionary(field, fc.jsonValue()))
      .map(([_tag, rest]) => ({ ...rest, _tag, attempt: 0 }))
    fc.assert(
      fc.property(fc.oneof(frame, fc.jsonValue()), (value) => {
        const decoded = codec.decode(value)
        if (Either.isLeft(decoded)) expect(decoded.left.length).toBeLessThan(300)
        else expect(value).toMatchObject({ _tag: decoded.right.message._tag })
      }),
      seeded
    )
  })
})
