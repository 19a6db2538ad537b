import type { Socket } from "node:net"

/** Connections that have yet to show what they are. */
export interface WaitingSockets {
  /** It counts until it is released or closed. If there are too many, the oldest silent one is closed, or else the oldest. */
  readonly add: (socket: Socket) => void
  readonly release: (socket: Socket) => void
  /** Closes one to make room. False if there is none. */
  readonly evict: () => boolean
}

/**
 * The old make way for the new, since to refuse the new would let idle connections lock everyone out. A real peer speaks
 * at once, and is done in a few round trips.
 */
export const makeWaitingSockets = (capacity: number): WaitingSockets => {
  const sockets = new Set<Socket>()
  const release = (socket: Socket) => void sockets.delete(socket)
  const evict = () => {
    const all = [...sockets]
    // The newest have had no time to speak.
    const victim = all.slice(0, all.length / 2).find(({ bytesRead }) => bytesRead === 0) ?? all[0]
    if (victim !== undefined) release(victim.destroy())
    return victim !== undefined
  }
  const add = (socket: Socket) => {
    if (sockets.size >= capacity) evict()
    sockets.add(socket.once("close", () => release(socket)))
  }
  return { add, release, evict }
}
