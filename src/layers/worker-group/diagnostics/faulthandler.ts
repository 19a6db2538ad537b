/* The text that Python's faulthandler writes: a paragraph for each thread, the innermost frame first. */

const isThread = (paragraph: string) => /^(Current thread|Thread) 0x/.test(paragraph)

const isOurs = (thread: string) =>
  /regroup\/_(probe_thread\.py", line \d+ in _run|children\.py", line \d+ in <lambda>)$/.test(thread)

/** Whether the line belongs to a dump's stacks. A traceback's frames have a comma after the line's number. */
export const isDumpLine = (line: string): boolean =>
  isThread(line) ||
  /^( {2}(File ".*", line [\d?]+ in |<no Python frame>|Garbage-collecting)|Extension modules: )/.test(line)

/** The threads of a dump, the main one first, and without the probe's own. */
const threadsIn = (dump: string): ReadonlyArray<string> =>
  dump
    .split(/\n\n+|\n(?=(?:Current thread|Thread) 0x)/)
    .map((paragraph) => paragraph.trimEnd())
    .filter((paragraph) => isThread(paragraph) && !isOurs(paragraph))
    .reverse()

/** A dump that was asked for, in the form of the probe's own answer, so that equal stacks are equal text. */
export const requestedStack = (dump: string): string | undefined => {
  const threads = threadsIn(dump).map((thread, index) => {
    const frames = thread.split("\n").slice(1).reverse().join("\n")
    return `${index === 0 ? "" : `Thread ${index}:\n`}${frames.replace(/(", line \d+) in /g, "$1, in ")}`
  })
  return threads.length === 0 ? undefined : threads.join("\n\n")
}

/** The report of a fatal signal with which `text` ends, the thread that died first. */
export const fatalStack = (text: string): string | undefined => {
  const start = text.lastIndexOf("Fatal Python error")
  if (start === -1) return undefined
  const report = text.slice(start).replace(/^Extension modules:.*/m, "")
  const threads = threadsIn(report)
  if (threads.length === 0) return report.trimEnd()
  const died = (thread: string) => Number(thread.startsWith("Current"))
  return [report.slice(0, report.indexOf("\n")), ...threads.toSorted((a, b) => died(b) - died(a))].join("\n\n")
}
