import { readdirSync } from "node:fs"
import * as Arr from "effect/Array"
import * as Effect from "effect/Effect"
import { describeFailure, exec } from "../../platform/exec.js"
import { readKernelFile } from "../../platform/procfs.js"
import type { Environment } from "./launcher.js"
import type { NumaBinding } from "./options.js"
import { startupFailure } from "./startupFailure.js"

/** A CPU that we may use. `core` and `cache` are the same for CPUs that share one. */
export interface Cpu {
  readonly id: number
  readonly node: number
  readonly socket: string
  readonly core: string
  readonly cache: string
}

/** The CPUs for one GPU, given each GPU's NUMA node. None if they do not go round. */
export const cpusFor = (
  binding: NumaBinding,
  cpus: ReadonlyArray<Cpu>,
  gpuNodes: ReadonlyArray<number>,
  gpu: number
): Array<number> => {
  const near = cpus.filter(({ node }) => node === gpuNodes[gpu])
  const neighbours = gpuNodes.flatMap((node, index) => (node === gpuNodes[gpu] ? [index] : []))
  const place = neighbours.indexOf(gpu)
  const sharing = (part: "core" | "cache") => Object.values(Arr.groupBy(near, (cpu) => `of ${cpu[part]}`))
  const choose = (): ReadonlyArray<Cpu> => {
    switch (binding) {
      case "node":
        return near
      case "socket":
        return cpus.filter(({ socket }) => socket === near[0]?.socket)
      case "exclusive": {
        const cores = sharing("core")
        const each = Math.floor(cores.length / neighbours.length)
        const start = (index: number) => index * each + Math.min(index, cores.length % neighbours.length)
        return each === 0 ? [] : cores.slice(start(place), start(place + 1)).flat()
      }
      case "core-complex": {
        const caches = sharing("cache").sort((a, b) => b.length - a.length)
        return caches[place % caches.length] ?? []
      }
    }
  }
  return choose()
    .map(({ id }) => id)
    .sort((a, b) => a - b)
}

/** Unfolds `0-2,4`. */
const parseRanges = (text: string): Array<number> =>
  [...text.matchAll(/(\d+)(?:-(\d+))?/g)].flatMap(([, first, last]) => Arr.range(Number(first), Number(last ?? first)))

const readCpu = (id: number): Cpu => {
  const folder = `/sys/devices/system/cpu/cpu${id}`
  const read = (file: string) => readKernelFile(`${folder}/${file}`)?.trim()
  const node = readdirSync(folder).find((name) => /^node\d+$/.test(name))
  const caches = Arr.range(0, 7).flatMap((index) => read(`cache/index${index}/shared_cpu_list`) ?? [])
  return {
    id,
    node: Number(node?.slice("node".length) ?? 0),
    socket: read("topology/physical_package_id") ?? "0",
    core: read("topology/thread_siblings_list") ?? `${id}`,
    cache: caches.at(-1) ?? "0"
  }
}

const failure = (reason: string) => startupFailure(`--numa-binding ${reason}`)

/** The NUMA node of each GPU that the ranks can see, in their order. */
const gpuNodes = Effect.fnUntraced(function* (env: Environment) {
  const query = ["nvidia-smi", "--query-gpu=index,uuid,pci.bus_id", "--format=csv,noheader"]
  const result = yield* exec(query, { env, timeout: "1 minute" })
  if (result.status !== 0) {
    return yield* failure(`needs nvidia-smi to find the GPUs, and it failed (${describeFailure(result)})`)
  }
  const gpus = [...result.output.matchAll(/^(\d+), *(\S+), *\w*(\w{4}:\S+)/gm)].map(([, index, uuid, address]) => {
    const node = Number(readKernelFile(`/sys/bus/pci/devices/${address?.toLowerCase()}/numa_node`) ?? 0)
    return { index, uuid, node: Math.max(0, node) }
  })
  const named = (name: string) =>
    gpus.find(({ index, uuid }) => index === name || (name.startsWith("GPU-") && uuid?.startsWith(name))) ?? []
  const visible = env.CUDA_VISIBLE_DEVICES?.split(",").flatMap((name) => named(name.trim())) ?? gpus
  return visible.map(({ node }) => node)
})

/** The CPUs of each local rank: those near the GPU with its number. */
export const bindRanks = Effect.fnUntraced(function* (binding: NumaBinding, count: number, env: Environment) {
  const nodes = yield* gpuNodes(env)
  if (nodes.length < count) return yield* failure(`needs a GPU for each of ${count} ranks, and found ${nodes.length}`)
  const allowed = /^Cpus_allowed_list:(.*)$/m.exec(readKernelFile("/proc/self/status") ?? "")?.[1] ?? ""
  const cpus = yield* Effect.try({ try: () => parseRanges(allowed).map(readCpu), catch: startupFailure })
  const chosen = Arr.makeBy(count, (gpu) => cpusFor(binding, cpus, nodes, gpu))
  const starved = chosen.findIndex((ids) => ids.length === 0)
  return starved === -1 ? chosen : yield* failure(`${binding} leaves no CPU for local rank ${starved}`)
})
