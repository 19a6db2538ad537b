/** The script of `regroup report`. It runs in the reader's browser, and puts workers' text only into text nodes. */
import type { PageData } from "../programs/views/report/data.js"
import { byStep, drawChart } from "./chart.js"
import { drawTimeline } from "./timeline.js"

const data: PageData = JSON.parse(document.getElementById("data")?.textContent ?? "")

for (const time of document.querySelectorAll("time")) {
  time.textContent = new Date(time.dateTime).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" })
}

for (const link of document.querySelectorAll<HTMLAnchorElement>("#troubles a")) {
  link.addEventListener("click", () => document.getElementById(link.hash.slice(1))?.setAttribute("open", ""))
}

const [lanes, tip] = [document.getElementById("lanes"), document.getElementById("tip")]
if (lanes && tip) drawTimeline(data, lanes, tip)

document.querySelectorAll("figure").forEach((figure, n) => {
  const [chart, host, readout] = [data.charts[n], figure.querySelector("div"), figure.querySelector("output")]
  if (!chart || !host || !readout) return
  drawChart(data, chart, host, readout)
  let stepHost: HTMLElement | undefined
  document.getElementById("against")?.addEventListener("change", ({ target }) => {
    host.hidden = target instanceof HTMLInputElement && target.value === "steps"
    const steps = byStep(chart)
    figure.hidden = host.hidden && (steps.at.length === 0 || chart.name === "step")
    if (stepHost === undefined) {
      stepHost = figure.appendChild(Object.assign(document.createElement("div"), { className: "chart" }))
      drawChart(undefined, steps, stepHost, readout)
    }
    stepHost.hidden = !host.hidden
  })
})
