import { DefaultDeserializer, DefaultSerializer } from "node:v8"
import { bytesOf } from "../../services/protocol/reduce.js"
import { fromText, survivesJson, toText } from "./payload.js"

/* A value whose typed arrays are large travels as a short text, with a gap for each array, and the arrays' bytes. */

/** Up to this many bytes of arrays go in the text itself, which saves a trip to the supervisor. */
export const maxInlineBytes = 32 * 1024

/** A value, or its text, and the bytes of the arrays that travel apart from it. */
export interface WithArrays<A> {
  readonly value: A
  readonly arrays: ReadonlyArray<Uint8Array>
}

const viewTypes = [
  ...[Float64Array, Float32Array, BigInt64Array, BigUint64Array, Int32Array, Uint32Array, Int16Array, Uint16Array],
  ...[Int8Array, Uint8Array, Uint8ClampedArray, DataView]
] as ReadonlyArray<new (buffer: ArrayBuffer) => ArrayBufferView>
const bufferType = viewTypes.length

const gapsMark = "^"

export const sizeOf = (arrays: ReadonlyArray<Uint8Array>): number => arrays.reduce((sum, { length }) => sum + length, 0)

/** Node gives every typed array and `DataView` to these two classes' hooks, wherever it lies in the value. */
class GapWriter extends DefaultSerializer {
  readonly arrays: Array<Uint8Array> = []
  /** It met something that only Node's own hook can write, or refuse. */
  gaveUp = false
  _writeHostObject(view: object) {
    const type = Buffer.isBuffer(view) ? bufferType : viewTypes.findIndex((View) => view instanceof View)
    if (type < 0 || !ArrayBuffer.isView(view)) this.gaveUp = true
    else {
      this.writeUint32(type)
      this.writeDouble(view.byteLength)
      this.arrays.push(bytesOf(view))
    }
  }
}

class GapReader extends DefaultDeserializer {
  readonly arrays: Array<Uint8Array> = []
  _readHostObject() {
    const View = viewTypes[this.readUint32()]
    const buffer = new ArrayBuffer(this.readDouble())
    this.arrays.push(new Uint8Array(buffer))
    return View === undefined ? Buffer.from(buffer) : new View(buffer)
  }
}

/** The arrays are the value's own, not copies. It throws on what cannot be sent. */
export const takeApart = (value: unknown): WithArrays<string> => {
  if (survivesJson(value)) return { value: JSON.stringify(value), arrays: [] }
  const writer = new GapWriter()
  writer.writeHeader()
  writer.writeValue(value)
  if (writer.gaveUp || sizeOf(writer.arrays) <= maxInlineBytes) return { value: toText(value), arrays: [] }
  return { value: gapsMark + writer.releaseBuffer().toString("base64"), arrays: writer.arrays }
}

/** The value is whole once its arrays have been filled. */
export const withEmptyArrays = (text: string): WithArrays<unknown> => {
  if (!text.startsWith(gapsMark)) return { value: fromText(text), arrays: [] }
  const reader = new GapReader(Buffer.from(text.slice(1), "base64"))
  reader.readHeader()
  return { value: reader.readValue(), arrays: reader.arrays }
}
