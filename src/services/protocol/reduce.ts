import type { NumericArray } from "../Collective.js"
import type { ElementType, ReduceOp } from "./collective.js"

/* The arithmetic of `allReduce`, and the base64 form in which its arrays travel. */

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

export const toPayload = (array: ArrayBufferView): string =>
  Buffer.from(array.buffer, array.byteOffset, array.byteLength).toString("base64")

export const fromPayload = (type: ElementType, payload: string): NumericArray =>
  // The copy aligns the bytes, which a slice of Buffer's pool need not be.
  new arrayTypes[type](new Uint8Array(Buffer.from(payload, "base64")).buffer)

export const payloadFits = (type: ElementType, length: number, payload: string): boolean =>
  Buffer.from(payload, "base64").length === length * arrayTypes[type].BYTES_PER_ELEMENT

const add = (a: number, b: number) => a + b
const combiners = { sum: add, mean: add, product: (a: number, b: number) => a * b, min: Math.min, max: Math.max }

/** Combines in rank order and in double precision, so that a result does not depend on who arrived first. */
export const reduce = (op: ReduceOp, type: ElementType, payloads: ReadonlyArray<string>): string => {
  const [first = "", ...rest] = payloads
  const total = Float64Array.from(fromPayload(type, first))
  const combine = combiners[op]
  for (const payload of rest) {
    const part = fromPayload(type, payload)
    for (let i = 0; i < total.length; i++) total[i] = combine(total[i] ?? 0, part[i] ?? 0)
  }
  return toPayload(new arrayTypes[type](op === "mean" ? total.map((sum) => sum / payloads.length) : total))
}
