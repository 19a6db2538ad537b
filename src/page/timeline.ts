import uPlot from "uplot"
import type { Band, Mark, PageData } from "../programs/views/report/data.js"
import { addPlot, colour, elapsed, font } from "./plot.js"

const rowHeight = 24
/** The row of the attempts, that of the checkpoints, and the first row of ranks. */
const rows = { attempts: 0, checkpoints: 1, ranks: 2 }
/** How near the pointer must come to a mark, in pixels. */
const hoverDistance = 8

const rowsOf = ({ lanes }: PageData, mark: Mark): ReadonlyArray<number> => {
  if (mark.kind === "checkpoint") return [rows.checkpoints]
  const hit = lanes.flatMap(({ first, last }, n) =>
    mark.ranks.some((rank) => first <= rank && rank <= last) ? [rows.ranks + n] : []
  )
  return hit.length > 0 ? hit : [rows.attempts]
}

const drawMark = (ctx: CanvasRenderingContext2D, kind: Mark["kind"], x: number, y: number) => {
  ctx.beginPath()
  if (kind === "fault") ctx.arc(x, y, 8, 0, 2 * Math.PI)
  const corners = {
    fault: [],
    checkpoint: [
      [0, -6],
      [5, 0],
      [0, 6],
      [-5, 0]
    ],
    warning: [
      [0, -7],
      [7, 6],
      [-7, 6]
    ]
  }[kind]
  for (const [dx = 0, dy = 0] of corners) ctx.lineTo(x + dx, y + dy)
  ctx.closePath()
  Object.assign(ctx, { fillStyle: colour(kind), strokeStyle: colour("card"), lineWidth: 3, lineJoin: "round" })
  ctx.stroke()
  ctx.fill()
  if (kind !== "fault") return
  Object.assign(ctx, { strokeStyle: "#fff", lineWidth: 2, lineCap: "round" })
  ctx.beginPath()
  for (const side of [-3, 3]) {
    ctx.moveTo(x + side, y - 3)
    ctx.lineTo(x - side, y + 3)
  }
  ctx.stroke()
}

/** When each attempt began and ended. */
const attemptsOf = (bands: ReadonlyArray<Band>) => {
  const attempts = new Map<number, { readonly from: number; readonly to: number }>()
  for (const { attempt, from, to } of bands) {
    if (attempt !== undefined) attempts.set(attempt, { from: attempts.get(attempt)?.from ?? from, to })
  }
  return attempts
}

/** The attempts, the checkpoints and a lane for each rank, on the time axis that the charts have too. */
export const drawTimeline = (data: PageData, host: HTMLElement, tip: HTMLElement): void => {
  const labels = [
    "attempts",
    "checkpoints",
    ...data.lanes.map(({ first, last }) => (first === last ? `rank ${first}` : `${first}–${last}`))
  ]
  const marks = data.marks.flatMap((mark) => rowsOf(data, mark).map((row) => ({ ...mark, row })))
  const attempts = attemptsOf(data.bands)

  const draw = (plot: uPlot) => {
    const { bbox, ctx } = plot
    const width = bbox.width / uPlot.pxRatio
    const x = (at: number) => plot.valToPos(at, "x")
    const middle = (row: number) => (row + 0.5) * rowHeight
    /** Draws a bar at least one pixel wide, so that the shortest can be seen. */
    const fill = (from: number, to: number, row: number, gap = 0) => {
      const [left, right] = [Math.max(0, x(from)), Math.min(width, x(to))]
      if (right >= left) ctx.fillRect(left, row * rowHeight + 3, Math.max(1, right - left - gap), rowHeight - 6)
      return { left, room: right - left }
    }
    ctx.save()
    ctx.translate(bbox.left, bbox.top)
    ctx.scale(uPlot.pxRatio, uPlot.pxRatio)
    Object.assign(ctx, { font: font(12), textAlign: "right", textBaseline: "middle", fillStyle: colour("note") })
    for (const [row, label] of labels.entries()) ctx.fillText(label, -12, middle(row))
    // The longest go first, so that a short one is not painted over.
    for (const band of data.bands.toSorted((a, b) => b.to - b.from - (a.to - a.from))) {
      ctx.fillStyle = colour(band.phase)
      data.lanes.forEach(({ first }, n) => {
        if (band.attempt === undefined || first < band.worldSize) fill(band.from, band.to, rows.ranks + n)
      })
    }
    Object.assign(ctx, { font: font(12, 600), textAlign: "left" })
    for (const [attempt, { from, to }] of attempts) {
      ctx.fillStyle = colour("line")
      const { left, room } = fill(from, to, rows.attempts, 2)
      const label = [`attempt ${attempt}`, `${attempt}`].find((text) => ctx.measureText(text).width + 12 < room)
      ctx.fillStyle = colour("text")
      if (label !== undefined) ctx.fillText(label, left + 6, middle(rows.attempts))
    }
    for (const { at, kind, row } of marks)
      if (x(at) >= -1 && x(at) <= width + 1) drawMark(ctx, kind, x(at), middle(row))
    ctx.restore()
  }

  const plot = addPlot(
    data,
    host,
    {
      height: labels.length * rowHeight + 28,
      padding: [4, 20, 0, 90],
      yAxis: { show: false },
      series: [{}, {}],
      scales: { y: { range: [0, 1] } },
      cursor: { points: { show: false } },
      hooks: { draw: [draw] }
    },
    [
      [0, data.length],
      [null, null]
    ]
  )

  const markAt = ({ offsetX, offsetY }: MouseEvent) => {
    const distance = (mark: Mark) => Math.abs(plot.valToPos(mark.at, "x") - offsetX)
    const near = marks.filter((mark) => mark.row === Math.floor(offsetY / rowHeight) && distance(mark) <= hoverDistance)
    return near.sort((a, b) => Number(b.kind === "fault") - Number(a.kind === "fault") || distance(a) - distance(b))[0]
  }

  plot.over.addEventListener("mousemove", (event) => {
    const mark = markAt(event)
    const at = mark?.at ?? plot.posToVal(event.offsetX, "x")
    const band = data.bands.find(({ from, to }) => from <= at && at <= to)
    const what = mark?.text ?? `${band?.attempt === undefined ? "" : `Attempt ${band.attempt}: `}${band?.name ?? ""}`
    tip.textContent = `${what}\n${elapsed(at, 1)} into the run, ${new Date(data.origin + at * 1000).toLocaleString()}`
    tip.hidden = false
    tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 24))}px`
    tip.style.top = `${event.clientY + 18}px`
    plot.over.style.cursor = mark?.link === undefined ? "" : "pointer"
  })
  plot.over.addEventListener("mouseleave", () => {
    tip.hidden = true
  })
  plot.over.addEventListener("click", (event) => {
    const target = document.getElementById(markAt(event)?.link ?? "")
    target?.setAttribute("open", "")
    target?.scrollIntoView({ block: "center" })
  })
}
