import type { NumericArray } from "../Collective.js"
import type { ElementType, ReduceOp } from "./collective.js"
import { block, floatSum } from "./floatSum.js"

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

/* V8 compiles a loop for the arrays that it has met. So each operation has a loop of its own, over these alone. */

const totals = new Float64Array(block)
const doubles = new Float64Array(block)

const add = (length: number) => {
  for (let i = 0; i < length; i++) totals[i] = (totals[i] as number) + (doubles[i] as number)
}

const folds: Record<ReduceOp, (length: number) => void> = {
  sum: add,
  mean: add,
  product: (length) => {
    for (let i = 0; i < length; i++) totals[i] = (totals[i] as number) * (doubles[i] as number)
  },
  min: (length) => {
    for (let i = 0; i < length; i++) totals[i] = Math.min(totals[i] as number, doubles[i] as number)
  },
  max: (length) => {
    for (let i = 0; i < length; i++) totals[i] = Math.max(totals[i] as number, doubles[i] as number)
  }
}

const fold = (op: ReduceOp, parts: ReadonlyArray<NumericArray>, divisor: number) => {
  const [first = [], ...others] = parts
  totals.set(first)
  for (const part of others) {
    doubles.set(part)
    folds[op](part.length)
  }
  if (divisor !== 1) for (let i = 0; i < first.length; i++) totals[i] = (totals[i] as number) / divisor
  return totals
}

/**
 * Combines in rank order and in double precision, so that a result does not depend on who arrived first. It is written
 * `into` bytes of the same length as a part, which may be one of them, and must be aligned.
 */
export const reduce = (op: ReduceOp, type: ElementType, parts: ReadonlyArray<Uint8Array>, into: Uint8Array): void => {
  const arrays = parts.map((bytes) => elementsOf(type, bytes))
  const result = elementsOf(type, into)
  const divisor = op === "mean" ? parts.length : 1
  for (let at = 0; at < result.length; at += block) {
    const blocks = arrays.map((array) => array.subarray(at, at + block))
    const length = Math.min(block, result.length - at)
    const sum = type === "f32" && folds[op] === add && length === block ? floatSum() : undefined
    result.set(sum?.(blocks, divisor) ?? fold(op, blocks, divisor).subarray(0, length), at)
  }
}
