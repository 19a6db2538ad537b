import { readKernelFile, withDescendants } from "../../src/layers/platform/procfs.js"

/** The processes below `pid`, the nearest first. One that ends meanwhile is left out, and is no error. */
export const descendantsOf = (pid: number): Array<number> => [...withDescendants([pid])].slice(1)

/** Those whose command line holds `text`. */
export const descendantsNamed = (pid: number, text: string): Array<number> =>
  descendantsOf(pid).filter((each) => readKernelFile(`/proc/${each}/cmdline`)?.includes(text))

/** The template's parent, the template and its spares, in that order. */
export const templatesOf = (pid: number): Array<number> => descendantsNamed(pid, "(regroup template)")
