import type { NumericArray } from "../Collective.js"
import type { ElementType, ReduceOp } from "./collective.js"

/* The arithmetic of `allReduce`, and the base64 form in which its small arrays travel. */

export const arrayTypes = {
  f64: Float64Array,
  f32: Float32Array,
  i32: Int32Array,
  u32: Uint32Array,
  i16: Int16Array,
  u16: Uint16Array,
  i8: Int8Array,
  u8: Uint8Array
} as const

export const bytesOf = (array: ArrayBufferView): Buffer => Buffer.from(array.buffer, array.byteOffset, array.byteLength)

/** The elements in place, unless the bytes must be copied to align them. */
export const elementsOf = (type: ElementType, bytes: Uint8Array): NumericArray => {
  const size = arrayTypes[type].BYTES_PER_ELEMENT
  const View: new (buffer: ArrayBufferLike, offset: number, length: number) => NumericArray = arrayTypes[type]
  const { buffer, byteOffset, length } = bytes.byteOffset % size === 0 ? bytes : new Uint8Array(bytes)
  return new View(buffer, byteOffset, length / size)
}

export const toPayload = (array: ArrayBufferView): string => bytesOf(array).toString("base64")

export const fromPayload = (type: ElementType, payload: string): NumericArray =>
  // The copy takes the bytes out of Buffer's pool.
  elementsOf(type, new Uint8Array(Buffer.from(payload, "base64")))

/*
 * V8 compiles a loop for the kinds of array that it has met, and one that has met many is several times slower. So each
 * operation has a loop of its own, over doubles alone, and the sum of `f32`, which gradients need, has others.
 */

type Fold = (total: Float64Array, part: Float64Array) => void

const add: Fold = (total, part) => {
  for (let i = 0; i < part.length; i++) total[i] = (total[i] as number) + (part[i] as number)
}

const folds: Record<ReduceOp, Fold> = {
  sum: add,
  mean: add,
  product: (total, part) => {
    for (let i = 0; i < part.length; i++) total[i] = (total[i] as number) * (part[i] as number)
  },
  min: (total, part) => {
    for (let i = 0; i < part.length; i++) total[i] = Math.min(total[i] as number, part[i] as number)
  },
  max: (total, part) => {
    for (let i = 0; i < part.length; i++) total[i] = Math.max(total[i] as number, part[i] as number)
  }
}

const addFloats = (total: Float64Array, a: Float32Array, b: Float32Array, at: number) => {
  for (let i = 0; i < total.length; i++) total[i] = (total[i] as number) + (a[at + i] as number) + (b[at + i] as number)
}

const addTwoFloats = (result: Float32Array, a: Float32Array, b: Float32Array, scale: number) => {
  for (let i = 0; i < result.length; i++) result[i] = ((a[i] as number) + (b[i] as number)) * scale
}

/** Few enough elements that their doubles stay in the processor's cache. */
const block = 2048
const totals = new Float64Array(block)
const doubles = new Float64Array(block)

const isFloats = (array: NumericArray | undefined) => array instanceof Float32Array

/**
 * Combines in rank order and in double precision, so that a result does not depend on who arrived first. It is written
 * `into` bytes of the same length as a part, which may be one of them, and must be aligned.
 */
export const reduce = (op: ReduceOp, type: ElementType, parts: ReadonlyArray<Uint8Array>, into: Uint8Array): void => {
  const arrays = parts.map((bytes) => elementsOf(type, bytes))
  const [first, second] = arrays
  const result = elementsOf(type, into)
  const fold = folds[op]
  if (first === undefined) return
  if (fold === add && arrays.length === 2 && isFloats(result) && isFloats(first) && isFloats(second)) {
    addTwoFloats(result, first, second, op === "mean" ? 0.5 : 1)
    return
  }
  for (let at = 0; at < result.length; at += block) {
    const length = Math.min(block, result.length - at)
    const [total, part] = [totals.subarray(0, length), doubles.subarray(0, length)]
    total.set(first.subarray(at, at + length))
    for (let index = 1, next = second; next !== undefined; next = arrays[++index]) {
      const following = arrays[index + 1]
      if (fold === add && isFloats(next) && isFloats(following)) {
        addFloats(total, next, following, at)
        index++
      } else {
        part.set(next.subarray(at, at + length))
        fold(total, part)
      }
    }
    if (op === "mean") for (let i = 0; i < length; i++) total[i] = (total[i] as number) / parts.length
    result.set(total, at)
  }
}
