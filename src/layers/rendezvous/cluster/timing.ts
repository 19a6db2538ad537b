/** Every interval of the protocol, derived from `--node-timeout`. All are in milliseconds. */
export const timingOf = (nodeTimeout: number) => ({
  /** Between two heartbeats on a link. */
  beat: Math.min(1000, nodeTimeout / 10),
  /** Between two renewals of a lease. */
  renewal: Math.min(2000, nodeTimeout / 5),
  /** Before a failed call to the store is made again. */
  retry: Math.min(250, nodeTimeout / 10),
  /** Silence after which a node stops trusting a link or a lease. It comes before any other node may give it up. */
  lapse: 0.9 * nodeTimeout,
  /** Silence after which the other end of a link has surely stopped trusting it. */
  lapsedThere: 0.96 * nodeTimeout,
  /** Silence after which a peer is lost. */
  lost: nodeTimeout
})
export type Timing = ReturnType<typeof timingOf>
