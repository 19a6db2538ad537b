/* The frames in the text of a Python or JavaScript stack, and which of them are the user's own. */

export interface Frame {
  readonly file: string
  readonly line: string
  readonly name: string | undefined
}

const python = /^[ |>]*File "(.*)", line (\d+)(?:,? in (.*))?$/
const javascript = /^\s+at (?:(\S.*?) \()?([^()]+):(\d+):\d+\)?$/

export const frameOn = (text: string): Frame | undefined => {
  if (text.length > 2000) return undefined
  const [, path, number, inside] = python.exec(text) ?? []
  if (path !== undefined && number !== undefined) return { file: path, line: number, name: inside }
  const [, name, file, line] = javascript.exec(text) ?? []
  return file === undefined || line === undefined ? undefined : { file, line, name }
}

/** Installed packages, the language's own library, generated code, and Regroup. */
const library =
  /^<|^node:|\/((site|dist)-packages|node_modules)\/|\/lib(64)?\/python3|\/torchinductor_|\/regroup\/_\w+(\/\w+)?\.py$/

export const isUsers = ({ file }: Frame): boolean => !library.test(file)

/** Python lists the innermost call last, but its fault handler and JavaScript list it first. */
export const isInnermostFirst = (stack: string): boolean =>
  /^(Current thread|Thread) 0x.*most recent call first|^ +at .*:\d+:\d+\)?$/m.test(stack)

/** The innermost last. */
export const framesIn = (stack: string): ReadonlyArray<Frame> => {
  const frames = stack.split("\n").flatMap((line) => frameOn(line) ?? [])
  return isInnermostFirst(stack) ? frames.reverse() : frames
}

/** The innermost line of the user's own code, or else of any: `loader.py:88, next_batch`. */
export const placeIn = (stack: string): string | undefined => {
  const frames = framesIn(stack)
  const frame = frames.findLast(isUsers) ?? frames.at(-1)
  return (
    frame && `${frame.file.slice(frame.file.lastIndexOf("/") + 1)}:${frame.line}${frame.name ? `, ${frame.name}` : ""}`
  )
}

/** The frames of a JavaScript traceback, less the message before them. Any other traceback is kept whole. */
export const framesOf = (traceback: string): string => traceback.slice(Math.max(0, traceback.search(/^ {4}at \S/m)))

/** A `stack` with which loggers show a worker's frames under this error, in the place of those that made it. */
export const stackOf = (error: Error, frames: string): string => `${error.name}: ${error.message}\n${frames}`.trimEnd()
