/** Far above any cluster, and low enough that `n[0-99999999999]` is refused at once. */
const maxHosts = 1_000_000

/** `08-11,15` as its numbers. The first of a range sets the width of all. */
const expandRanges = (ranges: string): ReadonlyArray<string> | undefined => {
  const numbers: Array<string> = []
  for (const range of ranges.split(",")) {
    const [, first, last = first] = /^(\d{1,15})(?:-(\d{1,15}))?$/.exec(range) ?? []
    const count = Number(last) - Number(first) + 1
    if (first === undefined || count < 1 || numbers.length + count > maxHosts) return undefined
    for (let i = 0; i < count; i++) numbers.push(`${Number(first) + i}`.padStart(first.length, "0"))
  }
  return numbers
}

/** `r[1-2]n[01-02]` as its product. In Slurm's order the last bracket counts fastest, and then the first. */
const expandPattern = (pattern: string): ReadonlyArray<string> | undefined => {
  let hosts = [""]
  const parts = pattern.split(/\[([^[\]]*)\]/)
  for (const [index, part] of parts.entries()) {
    const choices = index % 2 === 1 ? expandRanges(part) : /[[\]]/.test(part) ? undefined : [part]
    if (choices === undefined || hosts.length * choices.length > maxHosts) return undefined
    const before = hosts
    hosts =
      index === parts.length - 2
        ? before.flatMap((host) => choices.map((choice) => host + choice))
        : choices.flatMap((choice) => before.map((host) => host + choice))
  }
  return hosts
}

/** The hosts of a compressed Slurm node list, in order, or `undefined` if it is not one. */
export const expandHostlist = (list: string): ReadonlyArray<string> | undefined => {
  const hosts: Array<string> = []
  for (const pattern of list.match(/(?:\[[^[\]]*\]|[^,\s])+/g) ?? []) {
    const expanded = expandPattern(pattern)
    if (expanded === undefined || hosts.length + expanded.length > maxHosts) return undefined
    for (const host of expanded) hosts.push(host)
  }
  return hosts.length === 0 ? undefined : hosts
}
