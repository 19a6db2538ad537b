import { median, type Row } from "./benchmark.js"

const figure = (value: number): string =>
  Math.abs(value) >= 100 ? Math.round(value).toLocaleString("en-US") : String(Number(value.toPrecision(3)))

const ratio = (row: Row, rows: ReadonlyArray<Row>): string => {
  if (row.versus === undefined) return ""
  const other = rows.find(({ label }) => label === row.versus)
  if (other === undefined) throw new Error(`"${row.label}" is compared with "${row.versus}", which is not a row`)
  const share = median(row.samples) / median(other.samples)
  return `${share > 0 && share < 0.25 ? `1/${figure(1 / share)}` : `${figure(share)}x`} of ${other.label}`
}

/** A Markdown table, aligned so that it reads well in a terminal too. */
export const formatTable = (rows: ReadonlyArray<Row>): string => {
  const head = ["Measure", "Median", "Range", "Ratio", "Target"]
  const body = rows.map((row) => [
    row.label,
    row.samples.length === 0 ? "none" : `${figure(median(row.samples))} ${row.unit}`,
    row.samples.length > 1 ? `${figure(Math.min(...row.samples))} to ${figure(Math.max(...row.samples))}` : "",
    ratio(row, rows),
    row.target ?? ""
  ])
  const widths = head.map((title, column) => Math.max(title.length, ...body.map((line) => line[column]?.length ?? 0)))
  return [head, widths.map((width) => "-".repeat(width)), ...body]
    .map((line) => `| ${line.map((cell, column) => cell.padEnd(widths[column] ?? 0)).join(" | ")} |`)
    .join("\n")
}
