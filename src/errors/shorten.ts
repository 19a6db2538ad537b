import { frameOn, isInnermostFirst, isUsers } from "./frames.js"

/** Frames that follow one another, as those of one exception or one thread do. Each is the numbers of its lines. */
interface Run {
  /** The user's frames, the innermost first. */
  readonly own: Array<ReadonlyArray<number>>
  /** The line before the frames, such as a thread's name, and the one after, such as an exception's words. */
  readonly before: number
  after: number
}

const indentOf = (line: string | undefined) => line?.search(/[^ |>]/) ?? -1

const runsIn = (lines: ReadonlyArray<string>): ReadonlyArray<Run> => {
  const runs: Array<Run> = []
  const seen = new Set<string>()
  let frameIndent = Number.POSITIVE_INFINITY
  for (const [index, line] of lines.entries()) {
    const frame = frameOn(line)
    const open = runs.at(-1)?.after === index ? runs.at(-1) : undefined
    if (frame === undefined) {
      if (open !== undefined && indentOf(line) >= frameIndent) open.after++
      continue
    }
    const run = open ?? { own: [], before: index - 1, after: index }
    if (open === undefined) {
      runs.push(run)
      seen.clear()
    }
    run.after++
    frameIndent = indentOf(line)
    const source = indentOf(lines[index + 1]) > frameIndent ? [index + 1] : []
    // A recursion has the same few frames many times over.
    if (isUsers(frame) && !seen.has(line)) run.own.unshift([index, ...source])
    seen.add(line)
  }
  return runs
}

/** Groups of lines, from the one that a reader needs most. The innermost call comes last in `lines`. */
const byWorth = (lines: ReadonlyArray<string>, summary: string): ReadonlyArray<ReadonlyArray<number>> => {
  const isHeadline = ({ after }: Run) => Number(summary !== "" && (lines[after]?.includes(summary) ?? false))
  const runs = runsIn(lines)
    .toReversed()
    .toSorted((a, b) => isHeadline(b) - isHeadline(a))
  const fromTheEnd = lines.map((_, index) => [index]).reverse()
  const ends = runs.map(({ after, own }) => [...(own[0] ?? []), after])
  return [
    ...ends.slice(0, 1),
    ...fromTheEnd.slice(0, 1),
    ...ends.slice(1),
    ...runs.map(({ before }) => [before]),
    ...runs.slice(0, 1).map(({ after }) => [after - 1, after - 2, after + 1, after + 2]),
    ...runs.flatMap(({ own }) => own.slice(1)),
    ...fromTheEnd
  ]
}

const keep = (lines: ReadonlyArray<string>, limit: number, summary: string): ReadonlyArray<string> => {
  const kept = new Set<number>()
  /** A gap takes a line too. */
  const size = () => kept.size + [-1, ...kept].filter((at) => at + 1 < lines.length && !kept.has(at + 1)).length
  for (const group of byWorth(lines, summary)) {
    const added = group.filter((at) => lines[at] !== undefined && !kept.has(at))
    for (const at of added) kept.add(at)
    if (size() > limit) for (const at of added) kept.delete(at)
  }
  const order = [...kept].sort((a, b) => a - b)
  return [...order, lines.length].flatMap((at, index) => {
    const gap = at - (order[index - 1] ?? -1) - 1
    const between = gap > 1 ? [`  [${gap} lines left out]`] : lines.slice(at - gap, at)
    return [...between, ...lines.slice(at, at + 1)]
  })
}

/**
 * At most `limit` lines of a traceback, a stack or other output. It keeps the user's own frames and the words of each
 * exception, those of the one with this `summary` first, and then the innermost frames or the end.
 */
export const shorten = (lines: ReadonlyArray<string>, limit: number, summary = ""): ReadonlyArray<string> => {
  if (lines.length <= limit) return lines
  const telling = lines.filter((line) => !/^[ |]*[~^]+$/.test(line))
  if (telling.length <= limit) return telling
  if (!isInnermostFirst(telling.join("\n"))) return keep(telling, limit, summary)
  return keep(telling.toReversed(), limit, summary).toReversed()
}
