import { execFile } from "node:child_process"
import { generateKeyPairSync, randomUUID } from "node:crypto"
import { join } from "node:path"
import { promisify } from "node:util"
import { expect, it } from "vitest"
import { planOf, words } from "../cli/support.js"
import { root, until, workspace } from "../support/job.js"
import { lacks } from "../support/tools.js"
import { network } from "./network.js"

/** A real API server and Job controller, on a host of their own. There is no kubelet, so no pod ever runs. */
const controlPlane = async () => {
  const token = randomUUID()
  const kubeconfig = {
    "current-context": "test",
    contexts: [{ name: "test", context: { cluster: "test", user: "test" } }],
    clusters: [
      { name: "test", cluster: { server: "https://127.0.0.1:6443", "certificate-authority": "certs/apiserver.crt" } }
    ],
    users: [{ name: "test", user: { token } }]
  }
  const cwd = workspace({
    key: `${generateKeyPairSync("rsa", { modulusLength: 2048 }).privateKey.export({ type: "pkcs1", format: "pem" })}`,
    tokens: `${token},admin,1,system:masters`,
    kubeconfig: JSON.stringify(kubeconfig)
  })
  const [host] = network(["control"])
  const kubectl = async (line: string, ...more: ReadonlyArray<string>) => {
    const command = host.inside("kubectl", ...words(`--kubeconfig kubeconfig --cache-dir cache ${line}`), ...more)
    return (await promisify(execFile)(...command, { cwd })).stdout
  }
  host.start("etcd", ["--data-dir", "etcd"], { cwd })
  const server = host.start(
    "kube-apiserver",
    [
      `--etcd-servers http://127.0.0.1:2379 --bind-address 127.0.0.1 --advertise-address ${host.address}`,
      "--endpoint-reconciler-type none --cert-dir certs --token-auth-file tokens --authorization-mode RBAC",
      "--service-account-key-file key --service-account-signing-key-file key",
      "--service-account-issuer https://localhost --service-cluster-ip-range 10.214.0.0/24"
    ].flatMap(words),
    { cwd }
  )
  await server.waitFor(/Serving securely/)
  await until(server.output, () => kubectl("get --raw /readyz").catch(() => ""))
  const controllers = "--secure-port 0 --leader-elect=false --controllers job,serviceaccount,endpointslice"
  host.start("kube-controller-manager", words(`--kubeconfig kubeconfig ${controllers}`), { cwd })
  await until("the controllers", () => kubectl("get serviceaccount default").catch(() => ""))
  return kubectl
}

it.skipIf(lacks("namespaces") || lacks("etcd") || lacks("kubernetes"))(
  "the manifest gives pods whose command lines make one job, and bad usage fails it",
  async () => {
    const kubectl = await controlPlane()
    const get = async (line: string) => JSON.parse(await kubectl(`get -o json ${line}`))
    await kubectl("apply --validate=strict --warnings-as-errors -f", join(root, "deploy/kubernetes.yaml"))

    const { clusterIP, ports, selector } = (await get("service train")).spec
    expect(clusterIP).toBe("None")
    const pods = await until("the pods that the Service selects", async () => {
      const { items } = await get(`pods -l ${Object.entries(selector).map((label) => label.join("="))}`)
      return items.length === 3 && items.sort((a, b) => a.spec.hostname.localeCompare(b.spec.hostname))
    })
    for (const [index, { metadata, spec }] of pods.entries()) {
      const [{ args, env }] = spec.containers
      // What a kubelet would put in.
      const fieldOf = (name: string) => env.find((variable) => variable.name === name).valueFrom.fieldRef.fieldPath
      const fill = (_: string, name: string) => {
        const [, kind, key] = /^metadata\.(\w+)\['(.*)'\]$/.exec(fieldOf(name)) ?? []
        return fieldOf(name) === "status.podIP" ? "192.0.2.1" : metadata[kind][key]
      }
      expect(planOf(["-m", ...args.map((arg: string) => arg.replace(/\$\((\w+)\)/g, fill))])).toMatchObject({
        flags: { nnodes: { min: 3, max: 3 }, localAddr: "192.0.2.1" },
        topology: { host: `${pods[0].spec.hostname}.${spec.subdomain}`, port: ports[0].port, nodeRank: index }
      })
      expect(spec.subdomain).toBe("train")
    }

    const exited = { name: "train", image: "x", imageID: "", ready: false, restartCount: 0 }
    const status = { phase: "Failed", containerStatuses: [{ ...exited, state: { terminated: { exitCode: 2 } } }] }
    await kubectl(`patch pod ${pods[1].metadata.name} --subresource status --type merge -p`, JSON.stringify({ status }))
    const [condition] = await until("the Job to fail", async () => (await get("job train")).status.conditions)
    expect(condition).toMatchObject({ type: "FailureTarget", reason: "PodFailurePolicy" })
  }
)
