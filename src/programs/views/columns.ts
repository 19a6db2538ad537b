/* Measures, cuts and wraps text by the columns that it takes in a terminal. */

/** Characters that take two columns of a terminal. It errs on the wide side, so that a line never overflows. */
const wide =
  /[\u1100-\u115f\u2e80-\ua4cf\uac00-\ud7a3\uf900-\ufaff\ufe30-\ufe6f\uff00-\uff60\uffe0-\uffe6\u{10000}-\u{10ffff}\p{Emoji_Presentation}]/u

const columnsOf = (character: string) => (wide.test(character) ? 2 : 1)

export const widthOf = (text: string): number => [...text].reduce((sum, character) => sum + columnsOf(character), 0)

const head = (text: string, width: number): string => {
  let taken = ""
  let used = 0
  for (const character of text) {
    used += columnsOf(character)
    if (used > width) break
    taken += character
  }
  return taken
}

/** Cuts text to `width` columns, the last of them an ellipsis. */
export const fit = (text: string, width: number): string =>
  widthOf(text) <= width ? text : `${head(text, width - 1)}…`

/** Breaks one line into at most `lines` of `width` columns, at spaces where it can. */
export const wrap = (text: string, width: number, lines: number): ReadonlyArray<string> => {
  if (lines <= 1 || widthOf(text) <= width) return [fit(text, width)]
  const most = head(text, width)
  const space = text.lastIndexOf(" ", most.length)
  const cut = space > width / 2 ? space : most.length
  return [text.slice(0, cut), ...wrap(text.slice(cut).trimStart(), width, lines - 1)]
}

/** Each row on one line, with its cells in columns. */
export const aligned = (rows: ReadonlyArray<ReadonlyArray<string>>): ReadonlyArray<string> => {
  const widths = (rows[0] ?? []).map((_, column) =>
    rows.reduce((most, row) => Math.max(most, widthOf(row[column] ?? "")), 0)
  )
  return rows.map((row) =>
    row
      .map((cell, column) => cell + " ".repeat((widths[column] ?? 0) - widthOf(cell)))
      .join("  ")
      .trimEnd()
  )
}
