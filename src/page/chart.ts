import uPlot from "uplot"
import type { Chart, PageData } from "../programs/views/report/data.js"
import { addPlot, addStepPlot, axis, colour } from "./plot.js"

const formatValue = (value: number, digits: number) => {
  const size = Math.abs(value)
  if (size !== 0 && (size < 1e-3 || size >= 1e7)) return value.toExponential(digits - 1).replace(/\.?0*e/, "e")
  return String(Number.isInteger(value) ? value : Number(value.toPrecision(digits)))
}

/** The points that stand at the end, by step. Where steps were made again, the later values count. */
export const byStep = (chart: Chart): Chart => {
  const kept: Array<{ readonly step: number; readonly n: number }> = []
  chart.step.forEach((step, n) => {
    if (step === null) return
    while ((kept.at(-1)?.step ?? -Infinity) >= step) kept.pop()
    kept.push({ step, n })
  })
  const pick = (column: Chart["mean"]) => kept.map(({ n }) => column[n] ?? null)
  const at = kept.map(({ step }) => step)
  const notFinite = kept.map(({ n }) => chart.notFinite[n] ?? 0)
  return { ...chart, at, step: at, mean: pick(chart.mean), low: pick(chart.low), high: pick(chart.high), notFinite }
}

/**
 * One metric: its mean as a line, and its range as a band. With `data` it is drawn over time, with each fault as a
 * dashed rule; without, over steps.
 */
export const drawChart = (data: PageData | undefined, chart: Chart, host: HTMLElement, readout: HTMLElement): void => {
  const faults = data?.marks.filter(({ kind }) => kind === "fault") ?? []
  const drawFaults = (plot: uPlot) => {
    const { bbox, ctx } = plot
    const shown = faults
      .map(({ at }) => plot.valToPos(at, "x", true))
      .filter((x) => x >= bbox.left && x <= bbox.left + bbox.width)
    ctx.save()
    // The more faults, the fainter their lines: hundreds would hide the curve.
    Object.assign(ctx, {
      strokeStyle: colour("fault"),
      lineWidth: uPlot.pxRatio,
      globalAlpha: Math.min(0.7, 8 / shown.length)
    })
    ctx.setLineDash([3 * uPlot.pxRatio, 3 * uPlot.pxRatio])
    ctx.beginPath()
    for (const x of shown) {
      ctx.moveTo(x, bbox.top)
      ctx.lineTo(x, bbox.top + bbox.height)
    }
    ctx.stroke()
    ctx.restore()
  }

  const shadeNotFinite = (plot: uPlot) => {
    const { bbox, ctx } = plot
    const x = (at: number) => Math.min(bbox.left + bbox.width, Math.max(bbox.left, plot.valToPos(at, "x", true)))
    const { max = 0, min = 0 } = plot.scales.x ?? {}
    ctx.save()
    ctx.beginPath()
    chart.at.forEach((from, n) => {
      const to = chart.notFinite[n + 1] ? (chart.at[n + 1] ?? from) : from
      if (chart.notFinite[n] && to >= min && from <= max)
        ctx.rect(x(from) - uPlot.pxRatio, bbox.top, x(to) - x(from) + 2 * uPlot.pxRatio, bbox.height)
    })
    Object.assign(ctx, { fillStyle: colour("fault"), globalAlpha: 0.2 })
    ctx.fill()
    ctx.restore()
  }

  const read = ({ cursor }: uPlot) => {
    const index = cursor.idx ?? chart.mean.findLastIndex((value, n) => value !== null || chart.notFinite[n])
    const [value, step] = [chart.mean[index] ?? null, chart.step[index] ?? null]
    const text = value !== null ? formatValue(value, 4) : chart.notFinite[index] ? "not finite" : ""
    readout.textContent = text && `${text}${step === null || step === value ? "" : ` at step ${step}`}`
  }

  /** The values with a gap on both sides. They are drawn as points, because no line shows them. */
  const isolated = chart.mean.flatMap((value, n) =>
    value !== null && (chart.mean[n - 1] ?? chart.mean[n + 1] ?? null) === null ? [n] : []
  )
  const edge: uPlot.Series = { stroke: "transparent", width: 0.01, points: { show: false } }
  const curve = () => colour("curve")
  const add = data === undefined ? addStepPlot : addPlot.bind(undefined, data)
  const plot = add(
    host,
    {
      height: 170,
      padding: [8, 16, 0, 0],
      scales: chart.fromZero ? { y: { range: (_plot, _min, max) => [0, 1.1 * (max ?? 1)] } } : {},
      yAxis: { ...axis(), size: 56, values: (_plot, splits) => splits.map((value) => formatValue(value, 5)) },
      series: [
        {},
        edge,
        edge,
        {
          stroke: curve,
          width: 1.5,
          points: { size: 4, fill: curve, filter: (_plot, _series, show) => (show ? null : isolated) }
        }
      ],
      bands: [{ series: [1, 2], fill: () => colour("range") }],
      hooks: { draw: [shadeNotFinite, drawFaults], setCursor: [read] }
    },
    [chart.at, chart.high, chart.low, chart.mean]
  )
  read(plot)
}
