import * as Either from "effect/Either"

/*
 * The sum of `f32` arrays, which gradients need, in WebAssembly's vector instructions. In JavaScript it would take longer
 * than moving the bytes does. The opcodes are those of https://webassembly.github.io/spec/core/binary/.
 */

/** Few enough elements to stay in the processor's cache. */
export const block = 4096

/**
 * Large buffers begin 16 bytes into a page. On AMD's Zen 3, a copy to just past its source's place in a page is 17 times
 * slower than any other, so the blocks begin in the middle of one.
 */
const halfPage = 2048

/** Where the blocks lie in the module's memory: the totals as doubles, a part or the result, and a second part. */
const [floatsAt, secondAt] = [8 * block + halfPage, 12 * block + halfPage]

/** Signed LEB128. For a number that is not negative, it is also a valid unsigned one. */
const int = (n: number): Array<number> => (n < 64 ? [n] : [(n & 127) | 128, ...int(n >> 7)])
const sized = (bytes: ReadonlyArray<number>) => [...int(bytes.length), ...bytes]
const list = (...items: ReadonlyArray<ReadonlyArray<number>>) => [items.length, ...items.flat()]
const name = (text: string) => sized([...Buffer.from(text)])

const [i32, f64] = [0x7f, 0x7c]
const constant = (n: number) => [0x41, ...int(n)]
const simd = (opcode: number, ...rest: Array<number>) => [0xfd, ...(opcode < 128 ? [opcode] : [opcode, 1]), ...rest]

const divisor = [0x20, 0]
/** Byte offsets among the floats, and among the totals. */
const [inFloats, inTotals] = [
  [0x20, 1],
  [0x20, 2]
]

/** What each function does to the four elements at this offset from the loop's. */
const stepsAt = (at: number) => {
  const total = (half: number) => [...inTotals, ...simd(0x00, 0, ...int(2 * (at + half)))]
  const part = (half: number) => [...inFloats, ...simd(0x5d, 0, ...int(floatsAt + at + half)), ...simd(0x5f)]
  const setTotals = (value: (half: number) => Array<number>) =>
    [0, 8].flatMap((half) => [...inTotals, ...value(half), ...simd(0x0b, 0, ...int(2 * (at + half)))])
  const floats = (start: number) => [...inFloats, ...simd(0x00, 0, ...int(start + at))]
  const setFloats = (value: Array<number>) => [...inFloats, ...value, ...simd(0x0b, 0, ...int(floatsAt + at))]
  const lowHalves = simd(0x0d, 0, 1, 2, 3, 4, 5, 6, 7, 16, 17, 18, 19, 20, 21, 22, 23)
  return {
    widen: setTotals(part),
    add: setTotals((half) => [...total(half), ...part(half), ...simd(0xf0)]),
    divide: setTotals((half) => [...total(half), ...divisor, ...simd(0x14), ...simd(0xf3)]),
    narrow: setFloats([...total(0), ...simd(0x5e), ...total(8), ...simd(0x5e), ...lowHalves]),
    addPair: setFloats([...floats(floatsAt), ...floats(secondAt), ...simd(0xe4)])
  }
}

type Step = keyof ReturnType<typeof stepsAt>
const steps = ["widen", "add", "divide", "narrow", "addPair"] as const

/** `do { four steps; inTotals += 128 } while ((inFloats += 64) < 4 * block)` */
const loop = (step: Step) => {
  const body = [0, 16, 32, 48].flatMap((at) => stepsAt(at)[step])
  const next = [...inTotals, ...constant(128), 0x6a, 0x21, 2, ...inFloats, ...constant(64), 0x6a, 0x22, 1]
  return sized([...list([2, i32]), 0x03, 0x40, ...body, ...next, ...constant(4 * block), 0x49, 0x0d, 0, 0x0b, 0x0b])
}

const assemble = () => {
  const exported = steps.map((key, number) => [...name(key), 0, number])
  const sections = {
    1: list([0x60, ...list([f64]), 0]),
    3: list(...exported.map(() => [0])),
    5: list([0, 2]),
    7: list(...exported, [...name("memory"), 2, 0]),
    10: list(...steps.map(loop))
  }
  const body = Object.entries(sections).flatMap(([id, bytes]) => [Number(id), ...sized(bytes)])
  return Uint8Array.of(...Buffer.from("\0asm"), 1, 0, 0, 0, ...body)
}

type Exports = Record<Step, (divisor: number) => void> & {
  readonly memory: { readonly buffer: ArrayBuffer }
}

declare const WebAssembly: {
  readonly Module: new (bytes: Uint8Array) => object
  readonly Instance: new (module: object) => { readonly exports: Exports }
}

/** Sums whole blocks in order, as doubles, and divides. What it gives lasts until the next call. */
type FloatSum = (parts: ReadonlyArray<ArrayLike<number>>, by: number) => Float32Array

const instantiate = (): FloatSum => {
  const { add, addPair, divide, memory, narrow, widen } = new WebAssembly.Instance(new WebAssembly.Module(assemble()))
    .exports
  const floats = new Float32Array(memory.buffer, floatsAt, block)
  const secondFloats = new Float32Array(memory.buffer, secondAt, block)
  return (parts, by) => {
    const [first = [], second = []] = parts
    // The sum of two floats is the same whether or not it is rounded to a double first.
    if (parts.length === 2 && by === 1) {
      floats.set(first)
      secondFloats.set(second)
      addPair(by)
      return floats
    }
    let step = widen
    for (const part of parts) {
      floats.set(part)
      step(by)
      step = add
    }
    if (by !== 1) divide(by)
    narrow(by)
    return floats
  }
}

let made: Either.Either<FloatSum, unknown> | undefined

/** There is none under `ulimit -v`, which clusters often set: WebAssembly reserves gigabytes of addresses. */
export const floatSum = (): FloatSum | undefined => {
  made ??= Either.try(instantiate)
  return Either.getOrUndefined(made)
}
