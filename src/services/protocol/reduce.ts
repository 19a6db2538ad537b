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
const elementsOf = (type: ElementType, bytes: Uint8Array): NumericArray => {
  const size = arrayTypes[type].BYTES_PER_ELEMENT
  const View: new (buffer: ArrayBufferLike, offset: number, length: number) => NumericArray = arrayTypes[type]
  const { buffer, byteOffset, length } = bytes.byteOffset % size === 0 ? bytes : new Uint8Array(bytes)
  return new View(buffer, byteOffset, length / size)
}

export const toPayload = (array: ArrayBufferView): string => bytesOf(array).toString("base64")

/** It copies them, as they may lie in Buffer's pool. */
export const fromBytes = (type: ElementType, bytes: Uint8Array): NumericArray => elementsOf(type, new Uint8Array(bytes))

export const fromPayload = (type: ElementType, payload: string): NumericArray =>
  fromBytes(type, Buffer.from(payload, "base64"))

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

/** Few enough elements that their doubles stay in the processor's cache. */
const block = 2048
const totals = new Float64Array(block)
const doubles = new Float64Array(block)

/** Combines in rank order and in double precision, so that a result does not depend on who arrived first. */
export const reduce = (op: ReduceOp, type: ElementType, parts: ReadonlyArray<Uint8Array>): Buffer => {
  const [first = new arrayTypes[type](0), ...rest] = parts.map((bytes) => elementsOf(type, bytes))
  const bytes = Buffer.allocUnsafe(first.byteLength)
  const result = elementsOf(type, bytes)
  for (let at = 0; at < result.length; at += block) {
    const length = Math.min(block, result.length - at)
    const [total, part] = [totals.subarray(0, length), doubles.subarray(0, length)]
    total.set(first.subarray(at, at + length))
    for (const next of rest) {
      part.set(next.subarray(at, at + length))
      folds[op](total, part)
    }
    if (op === "mean") for (let i = 0; i < length; i++) total[i] = (total[i] as number) / parts.length
    result.set(total, at)
  }
  return bytesOf(result)
}
