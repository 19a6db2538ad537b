import { execFileSync, type SpawnOptions } from "node:child_process"
import { join } from "node:path"
import { type Running, start, workspace } from "./job.js"
import { reservePort } from "./nodes.js"

export interface EtcdMember {
  readonly host: string
  readonly port: number
  /** Starts it, or starts it again on its data. */
  readonly start: () => Running
  running: Running
}

export interface EtcdOptions {
  /** Where each member runs. One, on loopback, by default. */
  readonly hosts?: ReadonlyArray<{
    readonly address: string
    readonly start: (command: string, args: ReadonlyArray<string>, options?: SpawnOptions) => Running
  }>
  /** The folder that `certificates` made. Clients then need a certificate too. */
  readonly tls?: string
}

export const onLoopback = { address: "127.0.0.1", start }

export const isServing = (member: EtcdMember) => member.running.waitFor(/ready to serve client requests/)

/** A real etcd, which ends with the test. */
export const startEtcd = async ({ hosts = [onLoopback], tls }: EtcdOptions = {}) => {
  const folder = workspace()
  const plans = await Promise.all(
    hosts.map(async (host, index) => ({
      host,
      name: `m${index}`,
      port: await reservePort(),
      peer: `http://${host.address}:${await reservePort()}`
    }))
  )
  const members = plans.map(({ host, name, peer, port }): EtcdMember => {
    const client = `${tls ? "https" : "http"}://${host.address}:${port}`
    const args = [
      ...["--name", name, "--data-dir", join(folder, name), "--pre-vote"],
      ...["--listen-client-urls", client, "--advertise-client-urls", client],
      ...["--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer],
      ...["--initial-cluster", plans.map((plan) => `${plan.name}=${plan.peer}`).join(",")],
      ...["--election-timeout", "500", "--heartbeat-interval", "50", "--bcrypt-cost", "4"],
      ...(tls ? ["--cert-file", join(tls, "node.pem"), "--key-file", join(tls, "node.key")] : []),
      ...(tls ? ["--client-cert-auth", "--trusted-ca-file", join(tls, "ca.pem")] : [])
    ]
    const run = () => host.start("etcd", args)
    const member: EtcdMember = { host: host.address, port, running: run(), start: () => (member.running = run()) }
    return member
  })
  await Promise.all(members.map(isServing))
  return { members, endpoint: members.map(({ host, port }) => `${host}:${port}`).join(",") }
}

/** A folder with `ca.pem`, and `node.pem` with `node.key` for both ends. The gateway refuses a common name. */
export const certificates = (): string => {
  const cwd = workspace({ extensions: "subjectAltName=IP:127.0.0.1\nextendedKeyUsage=serverAuth,clientAuth\n" })
  const openssl = (line: string) => execFileSync("openssl", line.split(" "), { cwd, stdio: "ignore" })
  const newKey = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
  openssl(`req -x509 ${newKey} -keyout ca.key -out ca.pem -subj /CN=test-ca -days 2`)
  openssl(`req ${newKey} -keyout node.key -out node.csr -subj /O=test`)
  openssl("x509 -req -in node.csr -CA ca.pem -CAkey ca.key -CAcreateserial -days 2 -extfile extensions -out node.pem")
  return cwd
}
