import { lookup } from "node:dns/promises"
import { isIP, type Socket } from "node:net"
import { hostname, networkInterfaces } from "node:os"
import * as Effect from "effect/Effect"
import type { Route } from "./Network.js"

const unmapped = (address: string | undefined) => (address ?? "127.0.0.1").replace(/^::ffff:(?=\d+\.)/, "")

export const routeOf = (socket: Socket): Route => ({
  local: unmapped(socket.localAddress),
  remote: unmapped(socket.remoteAddress)
})

/** By its spelling alone. A machine's own name is not, even where it maps to 127.0.1.1. */
export const isLoopback = (host: string): boolean =>
  host === "localhost" || host === "::1" || (isIP(host) === 4 && host.startsWith("127."))

export const numeric = (host: string): string => (host === "localhost" ? "127.0.0.1" : host)

/** The address to listen on and to advertise, if all that the user gave say that the job is on this machine alone. */
export const loopbackFor = (storeHosts: ReadonlyArray<string>, given: string | undefined): string | undefined => {
  const address = given ?? (storeHosts.includes("::1") ? "::1" : "127.0.0.1")
  return [address, ...storeHosts].every(isLoopback) ? numeric(address) : undefined
}

/** Empty if the name does not resolve. */
const resolve = (host: string): Effect.Effect<ReadonlyArray<string>> =>
  Effect.tryPromise(() => lookup(host, { all: true })).pipe(
    Effect.timeout("5 seconds"),
    Effect.map((found) => found.map(({ address }) => address)),
    Effect.orElseSucceed(() => [])
  )

const interfaceOf = (address: string) =>
  Object.entries(networkInterfaces()).find(([, list]) => list?.some((entry) => entry.address === address))?.[0]

/** Whether `host` is this machine's own name, with or without its domain. */
export const isOwnName = (host: string): boolean => {
  const [ours, theirs] = [hostname().toLowerCase(), host.toLowerCase()]
  return ours === theirs || (isIP(host) === 0 && (theirs.startsWith(`${ours}.`) || ours.startsWith(`${theirs}.`)))
}

/** An address of this machine that `host` stands for, if it does stand for this machine. */
export const ownAddress = (host: string): Effect.Effect<string | undefined> =>
  Effect.map(resolve(host), (addresses) =>
    addresses.length === 0 && isOwnName(host)
      ? "127.0.0.1"
      : addresses.find((address) => isLoopback(address) || interfaceOf(address) !== undefined)
  )

/**
 * The interface that gloo must be told to use. Left alone, it takes the address of the host's name, and loopback if
 * there is none; peers on other machines cannot reach that.
 */
export const glooInterface = (advertised: string): Effect.Effect<string | undefined> =>
  Effect.gen(function* () {
    if (isLoopback(advertised)) return undefined
    const [chosen] = (yield* resolve(hostname())).filter((a) => isLoopback(a) || interfaceOf(a) !== undefined)
    if (chosen !== undefined && !isLoopback(chosen)) return undefined
    return (yield* resolve(advertised)).flatMap((a) => (isLoopback(a) ? [] : (interfaceOf(a) ?? [])))[0]
  })
