import { execFileSync } from "node:child_process"
import { randomBytes } from "node:crypto"
import { writeFileSync } from "node:fs"
import { join } from "node:path"

/** A machine of its own: a network namespace with a host name and a hosts file. */
export interface Namespace {
  readonly name: string
  readonly address: string
  /** The command line that runs `argv` on this host. */
  readonly inside: (...argv: ReadonlyArray<string>) => [string, Array<string>]
  /** Signals every process on the host. */
  readonly signal: (signal: NodeJS.Signals) => void
  /** Drops every packet to and from the other hosts. */
  readonly cut: () => void
  readonly heal: () => void
}

export interface NamespaceOptions {
  /** What a host's own name maps to: its address (the default), 127.0.1.1 as Debian has it, or nothing. */
  readonly ownName?: (name: string) => "address" | "loopback" | "nothing"
  /** Takes the clean-up, which also kills every process on the hosts. */
  readonly onEnd: (cleanUp: () => void) => void
  /** Where the hosts files go. */
  readonly folder: string
}

const ip = (...args: ReadonlyArray<string>) => execFileSync("ip", args, { encoding: "utf8" })

const enter = `hostname "$1" && mount --bind "$2" /etc/hosts && mount --bind "$3" /etc/nsswitch.conf && shift 3 && exec "$@"`

const dropAll = `table inet cut {
  chain input { type filter hook input priority 0; iifname "eth0" drop; }
  chain output { type filter hook output priority 0; oifname "eth0" drop; }
}`

/** Hosts on one bridge, with no route to anywhere else. It needs root, iproute2 and nftables. */
export const namespaces = (
  names: ReadonlyArray<string>,
  { ownName = () => "address", onEnd, folder }: NamespaceOptions
): Array<Namespace> => {
  const prefix = `regroup-${randomBytes(3).toString("hex")}`
  const made: Array<string> = []
  const addressOf = (name: string) => `10.213.0.${names.indexOf(name) + 1}`

  const signalAll = (namespace: string, signal: NodeJS.Signals) => {
    for (const pid of ip("netns", "pids", namespace).split("\n").filter(Boolean)) {
      try {
        process.kill(Number(pid), signal)
      } catch {
        // It has ended meanwhile.
      }
    }
  }
  onEnd(() => {
    for (const namespace of made) {
      signalAll(namespace, "SIGKILL")
      signalAll(namespace, "SIGKILL")
      ip("netns", "delete", namespace)
    }
  })
  const add = (namespace: string) => {
    ip("netns", "add", namespace)
    made.push(namespace)
    return (...commands: ReadonlyArray<string>) =>
      execFileSync("ip", ["-n", namespace, "-batch", "-"], { input: commands.join("\n") })
  }

  const onBridge = add(prefix)
  onBridge("link add br0 type bridge", "link set br0 up")
  const nsswitch = join(folder, "nsswitch.conf")
  writeFileSync(nsswitch, "passwd: files\ngroup: files\nhosts: files\n")

  return names.map((name, index): Namespace => {
    const namespace = `${prefix}-${name}`
    const address = addressOf(name)
    const onHost = add(namespace)
    onBridge(`link add v${index} type veth peer name eth0 netns ${namespace}`, `link set v${index} master br0 up`)
    onHost("link set lo up", `addr add ${address}/24 dev eth0`, "link set eth0 up")

    const own = { address: [`${address} ${name}`], loopback: [`127.0.1.1 ${name}`], nothing: [] }[ownName(name)]
    const others = names.filter((other) => other !== name).map((other) => `${addressOf(other)} ${other}`)
    const hostsFile = join(folder, `hosts.${name}`)
    writeFileSync(hostsFile, `${["127.0.0.1 localhost", ...own, ...others].join("\n")}\n`)

    const inside: Namespace["inside"] = (...argv) => [
      "ip",
      ["netns", "exec", namespace, "unshare", "-u", "-m", "sh", "-c", enter, "sh", name, hostsFile, nsswitch, ...argv]
    ]
    const nft = (input: string) => void execFileSync("ip", ["netns", "exec", namespace, "nft", input])
    return {
      name,
      address,
      inside,
      signal: (signal) => signalAll(namespace, signal),
      cut: () => nft(dropAll),
      heal: () => nft("delete table inet cut")
    }
  })
}
