import uPlot from "uplot"
import type { PageData } from "../programs/views/report/data.js"

export const colour = (name: string): string => getComputedStyle(document.body).getPropertyValue(`--${name}`)

export const font = (pixels: number, weight = 400): string => `${weight} ${pixels}px system-ui, sans-serif`

/** `1:05`, `2:01:05`, or with `digits`, `0:01.25`. */
export const elapsed = (seconds: number, digits = 0): string => {
  const whole = Number(seconds.toFixed(digits))
  const [hours, minutes] = [Math.floor(whole / 3600), Math.floor(whole / 60) % 60]
  const rest = (whole % 60).toFixed(digits).padStart(digits > 0 ? digits + 3 : 2, "0")
  return hours > 0 ? `${hours}:${String(minutes).padStart(2, "0")}:${rest}` : `${minutes}:${rest}`
}

const hours = [1, 2, 3, 6, 12, 24, 48, 168, 720, 8760].map((count) => count * 3600)
const increments = [0.001, 0.01, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, ...hours]

export const axis = (): uPlot.Axis => ({
  stroke: () => colour("note"),
  font: font(11),
  grid: { stroke: () => colour("grid"), width: 1 },
  ticks: { show: false }
})

const plots: Array<uPlot> = []

type Options = Partial<uPlot.Options> & { readonly height: number; readonly yAxis: uPlot.Axis }

/** Has a plot follow the page's width and colours. A hidden one has no width. */
const following = (plot: uPlot, host: HTMLElement) => {
  new ResizeObserver(
    () => host.clientWidth > 0 && plot.setSize({ width: host.clientWidth, height: plot.height })
  ).observe(host)
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => plot.redraw(false))
  return plot
}

/**
 * Adds a plot over the run's time. All these share one cursor and one zoom.
 */
export const addPlot = (data: PageData, host: HTMLElement, options: Options, columns: uPlot.AlignedData): uPlot => {
  const whole = { min: 0, max: Math.max(data.length, 0.001) }
  const zoom = (range: typeof whole) => {
    for (const each of plots) each.setScale("x", range)
  }
  const timeAxis: uPlot.Axis = {
    ...axis(),
    size: 24,
    space: 70,
    incrs: increments,
    values: (_plot, splits, _axis, _space, step) => splits.map((at) => elapsed(at, step >= 1 ? 0 : step >= 0.1 ? 1 : 3))
  }
  const select = (plot: uPlot) => {
    const { left, width } = plot.select
    if (width < 2) return
    const range = { min: plot.posToVal(left, "x"), max: plot.posToVal(left + width, "x") }
    plot.setSelect({ left: 0, top: 0, width: 0, height: 0 }, false)
    if (range.max - range.min >= 0.005) zoom(range)
  }
  const plot = new uPlot(
    {
      series: [{}],
      ...options,
      width: host.clientWidth,
      legend: { show: false },
      scales: {
        ...options.scales,
        x: { time: false, auto: false, ...whole, range: (_plot, min, max) => [min ?? 0, max ?? whole.max] }
      },
      axes: [timeAxis, options.yAxis],
      cursor: {
        y: false,
        drag: { x: true, y: false, setScale: false },
        sync: { key: "run", filters: { pub: (type) => type === "mousemove" || type === "mouseleave" } },
        bind: { dblclick: () => null },
        ...options.cursor
      },
      hooks: { ...options.hooks, setSelect: [select] }
    },
    columns,
    host
  )
  plots.push(plot)
  plot.over.addEventListener("dblclick", () => zoom(whole))
  return following(plot, host)
}

/** Adds a plot over steps, with a zoom of its own. */
export const addStepPlot = (host: HTMLElement, options: Options, columns: uPlot.AlignedData): uPlot => {
  const steps: uPlot.Axis = {
    ...axis(),
    size: 24,
    space: 70,
    filter: (_plot, splits) => splits.map((at) => (Number.isInteger(at) ? at : null))
  }
  const own = {
    legend: { show: false },
    scales: { ...options.scales, x: { time: false } },
    axes: [steps, options.yAxis],
    cursor: { y: false }
  }
  return following(new uPlot({ series: [{}], ...options, ...own, width: host.clientWidth }, columns, host), host)
}
