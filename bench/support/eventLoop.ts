/** Runs `work` beside a timer of 1 ms. Gives its result, and the timer's longest wait in milliseconds. */
export const withLongestHold = async <A>(work: () => Promise<A>): Promise<{ result: A; held: number }> => {
  let last = performance.now()
  let held = 0
  const tick = () => {
    held = Math.max(held, performance.now() - last)
    last = performance.now()
  }
  const timer = setInterval(tick, 1)
  const result = await work().finally(() => clearInterval(timer))
  tick()
  return { result, held }
}
