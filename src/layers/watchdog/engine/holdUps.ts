/** The stretches of time in which Regroup itself kept a rank waiting. They count against no rank's deadline. */
export interface HoldUps {
  /** Holds until `release` is called with the same key. Holds may overlap. */
  readonly hold: (key: unknown) => void
  readonly release: (key: unknown) => void
  /** How much of the time from `since` until now was held up. */
  readonly since: (since: number) => number
}

/** A wait that spans more hold-ups than this is excused the latest ones only. */
const remembered = 4096

export const makeHoldUps = (now: () => number): HoldUps => {
  const keys = new Set<unknown>()
  const past: Array<{ readonly from: number; readonly to: number }> = []
  let from = 0
  return {
    hold: (key) => {
      if (keys.size === 0) from = now()
      keys.add(key)
    },
    release: (key) => {
      if (!keys.delete(key) || keys.size > 0) return
      const to = now()
      if (to > from && past.push({ from, to }) > remembered) past.shift()
    },
    since: (since) => {
      let total = keys.size === 0 ? 0 : Math.max(0, now() - Math.max(from, since))
      for (let at = past.length - 1, last = past[at]; last !== undefined && last.to > since; last = past[--at]) {
        total += last.to - Math.max(last.from, since)
      }
      return total
    }
  }
}
