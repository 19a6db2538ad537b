/** Edits between two words, where swapping neighbours counts as one. */
const distance = (a: string, b: string): number => {
  let older: Array<number> = []
  let last = Array.from({ length: b.length + 1 }, (_, j) => j)
  const at = (row: ReadonlyArray<number>, j: number) => row[j] ?? Number.POSITIVE_INFINITY
  for (let i = 1; i <= a.length; i++) {
    const row = [i]
    for (let j = 1; j <= b.length; j++) {
      const change = at(last, j - 1) + (a[i - 1] === b[j - 1] ? 0 : 1)
      const swap = a[i - 1] === b[j - 2] && a[i - 2] === b[j - 1] ? at(older, j - 2) + 1 : change
      row.push(Math.min(change, swap, at(last, j) + 1, at(row, j - 1) + 1))
    }
    older = last
    last = row
  }
  return at(last, b.length)
}

/** The known word that `typed` most likely meant, if any is close. */
export const nearest = (typed: string, known: Iterable<string>): string | undefined => {
  const word = typed.slice(0, 64).toLowerCase().replaceAll("_", "-")
  const stem = word.replace(/^-+/, "")
  const limit = Math.max(1, Math.floor(stem.length / 3))
  const [best] = [...known]
    .map((name) => {
      const edits = distance(stem, name.toLowerCase().replace(/^-+/, ""))
      return { name, edits: stem.length > 2 && name.includes(stem) ? Math.min(edits, limit) : edits }
    })
    .filter(({ edits }) => edits <= limit)
    .sort((a, b) => a.edits - b.edits)
  return best?.name
}

/** ` Did you mean X?`, or nothing. */
export const didYouMean = (typed: string, known: Iterable<string>): string => {
  const name = nearest(typed, known)
  return name === undefined ? "" : ` Did you mean ${name}?`
}
