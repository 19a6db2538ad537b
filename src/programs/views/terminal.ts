// biome-ignore-start lint/suspicious/noControlCharactersInRegex: finding them is this file's job
const colour = /\x1b\[[0-9;:]{0,64}m/g
/** Control characters other than tab and newline, and the marks that reorder or break a line. */
const control = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]/g
// biome-ignore-end lint/suspicious/noControlCharactersInRegex: finding them is this file's job

const escapeControl = (character: string): string => {
  const code = character.charCodeAt(0)
  return code < 0x100 ? `\\x${code.toString(16).padStart(2, "0")}` : `\\u${code.toString(16).padStart(4, "0")}`
}

/** The text that a line ends up showing, when carriage returns redraw it as a progress bar does. */
const lastDrawn = (line: string): string => line.split("\r").findLast((part) => part !== "") ?? ""

/**
 * Makes text from a worker or a file safe for a terminal. Colours are dropped, and other control characters escaped.
 */
export const safeText = (text: string): string =>
  text.replace(colour, "").split("\n").map(lastDrawn).join("\n").replace(control, escapeControl)

/** Cuts text to `width` characters, the last of them an ellipsis. */
export const clip = (text: string, width: number): string =>
  text.length <= width ? text : `${text.slice(0, Math.max(0, width - 1)).replace(/[\ud800-\udbff]$/, "")}…`

/** `safeText` on one line of at most `width` characters. */
export const safeLine = (text: string, width: number = Number.POSITIVE_INFINITY): string =>
  clip(safeText(text).replace(/\s+/g, " ").trim(), width)

/** A flag or command beside what it means. */
export const helpRow = (term: string, meaning: string): string => `  ${term.padEnd(36)}  ${meaning}`

type Style = "bold" | "dim" | "red" | "green" | "yellow"
export type Paint = (style: Style, text: string) => string

const codes: Record<Style, number> = { bold: 1, dim: 2, red: 31, green: 32, yellow: 33 }

export const plain: Paint = (_style, text) => text

/** Colours for a terminal, unless `NO_COLOR` is set or the terminal is dumb. */
export const paintFor = (stream: { readonly isTTY?: boolean }): Paint =>
  stream.isTTY === true && !process.env.NO_COLOR && process.env.TERM !== "dumb"
    ? (style, text) => `\x1b[${codes[style]}m${text}\x1b[0m`
    : plain
