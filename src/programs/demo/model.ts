/** A small network that learns a curve: one input, one hidden layer of tanh units, one output. */

const hidden = 16
const batchSize = 32
const learningRate = 0.1

const target = (x: number) => Math.sin(3 * x)

/** A repeatable number in [-1, 1), so that a resumed run sees the same batches as an unbroken one. */
const noise = (a: number, b: number, c: number) =>
  2 * (Math.abs(Math.sin(a * 12.9898 + b * 78.233 + c * 37.719 + 1) * 43758.5453) % 1) - 1

/** Each unit has an input weight, a bias and an output weight, in that order. */
export const initialWeights = (): Float64Array =>
  Float64Array.from({ length: 3 * hidden }, (_, index) => noise(-1, 0, index) * ([4, 2, 0.3][index % 3] ?? 0))

/** The mean squared error on this rank's share of a step's batch, and its gradient. */
export const backward = (
  weights: Float64Array,
  step: number,
  rank: number
): { readonly loss: number; readonly gradient: Float64Array } => {
  const units = Array.from({ length: hidden }, (_, unit) => {
    const [input = 0, bias = 0, output = 0] = weights.subarray(3 * unit)
    return { input, bias, output, slope: { input: 0, bias: 0, output: 0 } }
  })
  let loss = 0
  for (let sample = 0; sample < batchSize; sample++) {
    const x = noise(step, rank, sample)
    const active = units.map((unit) => ({ ...unit, value: Math.tanh(unit.input * x + unit.bias) }))
    const error = active.reduce((sum, { output, value }) => sum + output * value, 0) - target(x)
    const share = (2 * error) / batchSize
    loss += error ** 2 / batchSize
    for (const { output, slope, value } of active) {
      const inner = share * output * (1 - value ** 2)
      slope.input += inner * x
      slope.bias += inner
      slope.output += share * value
    }
  }
  return { loss, gradient: Float64Array.from(units.flatMap(({ slope }) => [slope.input, slope.bias, slope.output])) }
}

export const descend = (weights: Float64Array, gradient: Float64Array): Float64Array =>
  weights.map((weight, index) => weight - learningRate * (gradient[index] ?? 0))
