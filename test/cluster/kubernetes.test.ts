import { execFile } from "node:child_process"
import { generateKeyPairSync, randomUUID } from "node:crypto"
import { join } from "node:path"
import { promisify } from "node:util"
import * as Duration from "effect/Duration"
import { expect, it } from "vitest"
import { planOf, words } from "../cli/support.js"
import { bin, root, start, until, workspace } from "../support/job.js"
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

type Kubectl = Awaited<ReturnType<typeof controlPlane>>

/** The pods that the selector finds and that have not ended, by index, once there are three. */
const threePods = (kubectl: Kubectl, selector: string) =>
  until(`three pods with ${selector}`, async () => {
    const { items } = JSON.parse(await kubectl(`get -o json pods -l ${selector} --field-selector status.phase=Pending`))
    return items.length === 3 && items.sort((a, b) => a.spec.hostname.localeCompare(b.spec.hostname))
  })

/** Says of a pod what a kubelet would. */
const endPod = (kubectl: Kubectl, { metadata, spec }, exitCode: number, conditions: ReadonlyArray<object> = []) => {
  const exited = { name: spec.containers[0].name, image: "x", imageID: "", ready: false, restartCount: 0 }
  const status = {
    phase: "Failed",
    conditions,
    containerStatuses: [{ ...exited, state: { terminated: { exitCode } } }]
  }
  return kubectl(`patch pod ${metadata.name} --subresource status --type merge -p`, JSON.stringify({ status }))
}

const checkJob = async (kubectl: Kubectl) => {
  const get = async (line: string) => JSON.parse(await kubectl(`get -o json ${line}`))
  await kubectl("apply --validate=strict --warnings-as-errors -f", join(root, "deploy/kubernetes.yaml"))

  const { clusterIP, ports, selector } = (await get("service train")).spec
  expect(clusterIP).toBe("None")
  const pods = await threePods(kubectl, `${Object.entries(selector).map((label) => label.join("="))}`)
  for (const [index, { metadata, spec }] of pods.entries()) {
    const [{ args, env }] = spec.containers
    // What a kubelet would put in.
    const fieldOf = (name: string) => env.find((variable) => variable.name === name).valueFrom.fieldRef.fieldPath
    const fill = (_: string, name: string) => {
      const [, kind, key] = /^metadata\.(\w+)\['(.*)'\]$/.exec(fieldOf(name)) ?? []
      return fieldOf(name) === "status.podIP" ? "192.0.2.1" : metadata[kind][key]
    }
    const plan = planOf(["-m", ...args.map((arg: string) => arg.replace(/\$\((\w+)\)/g, fill))])
    expect(plan).toMatchObject({
      flags: { nnodes: { min: 3, max: 3 }, localAddr: "192.0.2.1" },
      topology: { host: `${pods[0].spec.hostname}.${spec.subdomain}`, port: ports[0].port, nodeRank: index },
      warnings: []
    })
    expect(spec).toMatchObject({ subdomain: "train", enableServiceLinks: false, shareProcessNamespace: true })
    expect(Duration.toSeconds(plan.settings.shutdownTimeout)).toBeLessThan(spec.terminationGracePeriodSeconds)
  }

  // One pod is evicted, and the others save and exit. Only the last pod's failure may count.
  await endPod(kubectl, pods[0], 137, [{ type: "DisruptionTarget", status: "True" }])
  await endPod(kubectl, pods[1], 143)
  await until("the Job to hear of both", async () => {
    const { items } = await get(`pods ${pods[0].metadata.name} ${pods[1].metadata.name}`)
    return items.every(({ metadata }) => metadata.finalizers === undefined)
  })
  await endPod(kubectl, pods[2], 2)
  const status = await until("the Job to fail", async () => {
    const { status } = await get("job train")
    return status.conditions?.some(({ type }) => type === "Failed") && status
  })
  expect(status.conditions[0]).toMatchObject({ type: "FailureTarget", reason: "PodFailurePolicy" })
  expect(status.failed).toBe(1)
}

/** Kubeflow is not installed. Its kinds get no schema, and the test makes the Job that its controllers would. */
const checkKubeflow = async (kubectl: Kubectl) => {
  const create = (object: object) => {
    const file = join(workspace({ object: JSON.stringify(object) }), "object")
    return kubectl("create --validate=strict --warnings-as-errors -f", file)
  }
  const group = "trainer.kubeflow.org"
  const schema = { openAPIV3Schema: { type: "object", "x-kubernetes-preserve-unknown-fields": true } }
  for (const kind of ["TrainingRuntime", "TrainJob"]) {
    const plural = `${kind.toLowerCase()}s`
    const versions = [{ name: "v1alpha1", served: true, storage: true, schema }]
    await create({
      apiVersion: "apiextensions.k8s.io/v1",
      kind: "CustomResourceDefinition",
      metadata: { name: `${plural}.${group}` },
      spec: { group, scope: "Namespaced", names: { kind, plural }, versions }
    })
  }
  const applied = await until("the kinds", () =>
    kubectl("apply -o json -f", join(root, "deploy/kubeflow.yaml")).catch(() => "")
  )
  const [runtime, trainJob] = JSON.parse(applied).items
  expect(trainJob.spec.runtimeRef).toEqual({ kind: runtime.kind, name: runtime.metadata.name })
  const { spec } = runtime.spec.template.spec.replicatedJobs[0].template
  const indexed = { ...spec, completionMode: "Indexed", completions: 3, parallelism: 3 }
  await create({ apiVersion: "batch/v1", kind: "Job", metadata: { name: "train-node-0" }, spec: indexed })
  const [pod] = await threePods(kubectl, "job-name=train-node-0")
  expect(pod.spec.containers[0].env.map(({ name }) => name)).toContain("REGROUP_TOKEN")

  const host = "train-node-0-0.train"
  const env = { PET_NNODES: "3", PET_NPROC_PER_NODE: "auto", PET_NODE_RANK: "2", PET_MASTER_ADDR: host }
  expect(planOf(["-m", ...trainJob.spec.trainer.command.slice(1)], { ...env, PET_MASTER_PORT: "29500" })).toMatchObject(
    {
      flags: { nprocPerNode: trainJob.spec.trainer.resourcesPerNode.limits["nvidia.com/gpu"] },
      topology: { host, port: 29500, nodeRank: 2 },
      warnings: []
    }
  )
}

it.skipIf(lacks("namespaces") || lacks("etcd") || lacks("kubernetes"))(
  "the manifests give pods whose command lines make one job, which an eviction does not count against",
  async () => {
    const kubectl = await controlPlane()
    await checkJob(kubectl)
    await checkKubeflow(kubectl)
  }
)

it.skipIf(lacks("namespaces"))(
  "as a container's process 1, Regroup asks for an init, and stops on SIGTERM",
  async () => {
    const program = ["--no-python", "sh", "-c", "kill 1; exec sleep 1000"]
    const line = [...words("--pid --fork --mount-proc --kill-child"), process.execPath, bin, ...program]
    const { code, stderr } = await start("unshare", line, { cwd: workspace() }).finished
    expect([code, stderr]).toEqual([143, expect.stringContaining("Regroup is process 1")])
  }
)
