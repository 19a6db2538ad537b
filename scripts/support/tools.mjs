// Finds the programs that the tests need, or installs them under the ignored .tools/. Nothing else is changed.
import { spawnSync } from "node:child_process"
import { existsSync, rmSync } from "node:fs"
import { delimiter, join } from "node:path"
import { root, step, tell } from "./setup.mjs"

export const inCi = !["", "0", "false"].includes(process.env.CI ?? "")

/** @type {(...path: Array<string>) => string} */
const local = (...path) => join(root, ".tools", ...path)

/** @type {(command: string) => boolean} */
const onPath = (command) =>
  (process.env.PATH ?? "").split(delimiter).some((folder) => existsSync(join(folder, command)))

/** Several tools share a folder, and what has failed once would only fail again. */
const tried = new Set()

/** @type {(name: string, packages: ReadonlyArray<string>, pipPackages?: ReadonlyArray<string>) => void} */
const install = (name, packages, pipPackages) => {
  if (tried.has(name)) return
  tried.add(name)
  const prefix = local(name)
  const fresh = !existsSync(prefix)
  const conda = () => {
    const verb = existsSync(join(prefix, "conda-meta")) ? "install" : "create"
    return step("micromamba", [verb, "-y", "-q", "-p", prefix, "--override-channels", "-c", "conda-forge", ...packages])
  }
  const pip = () =>
    step("python3", ["-m", "venv", prefix]) &&
    step(join(prefix, "bin/python"), ["-m", "pip", "install", "-q", "--retries", "1", ...pipPackages])
  const ways = [
    ...(onPath("micromamba") ? [{ by: "micromamba", run: conda }] : []),
    ...(pipPackages && onPath("python3") && !existsSync(join(prefix, "conda-meta")) ? [{ by: "pip", run: pip }] : [])
  ]
  for (const { by, run } of ways) {
    tell(`Installing .tools/${name} with ${by}; this happens once...`)
    if (run()) return
    if (fresh) rmSync(prefix, { recursive: true, force: true })
  }
}

/**
 * The interpreter behind a name, if it has these modules. Going past a shim saves each worker its start-up time.
 * @type {(python: string, modules: ReadonlyArray<string>) => string | undefined}
 */
const interpreterWith = (python, modules) => {
  const code =
    "import importlib.util, sys; assert sys.version_info >= (3, 9) and all(map(importlib.util.find_spec, sys.argv[1:])); print(sys.executable)"
  const { status, stdout } = spawnSync(python, ["-c", code, ...modules], { encoding: "utf8" })
  return status === 0 ? stdout.trim() : undefined
}

const torch = ["torch", "numpy"]
const jupyter = ["ipykernel", "jupyter_client"]
const linters = ["ruff", "mypy"]

/** @type {(modules: ReadonlyArray<string>, fits?: (python: string) => boolean) => string | undefined} */
const findPython = (modules, fits = () => true) => {
  const { PYTHON_EXEC, REGROUP_TEST_PYTHON } = process.env
  const names = REGROUP_TEST_PYTHON
    ? [REGROUP_TEST_PYTHON]
    : [local("python/bin/python"), PYTHON_EXEC, "python3", "python"]
  for (const name of names) {
    const found = name && interpreterWith(name, modules)
    if (found && fits(found)) return found
  }
}

/**
 * Points the torch tests at CUDA and NCCL, if a Python here has them. None is installed for it.
 * @type {() => boolean}
 */
export const provideGpu = () => {
  const check = "import torch; assert torch.cuda.is_available() and torch.distributed.is_nccl_available()"
  const python = findPython(torch, (found) => spawnSync(found, ["-c", check]).status === 0)
  if (python === undefined) return false
  process.env.REGROUP_TEST_PYTHON = python
  process.env.REGROUP_TEST_DEVICE = "cuda"
  process.env.REGROUP_TEST_BACKEND ??= "nccl"
  // The ranks share GPUs where there are too few.
  process.env.REGROUP_NO_GPU_CHECK = "1"
  return true
}

const installPython = () => {
  const rest = ["numpy", ...jupyter, ...linters]
  install("python", ["python=3.12", "pytorch-cpu", "pip", "setuptools", ...rest], ["torch", "setuptools", ...rest])
}

/** @type {(modules: ReadonlyArray<string>) => boolean} */
const providePython = (modules) => {
  // A Python that has torch is enough to go on with, but CI may skip nothing.
  if (!process.env.REGROUP_TEST_PYTHON && !findPython(inCi ? [...torch, ...jupyter] : torch)) installPython()
  const python = findPython([...torch, ...jupyter]) ?? findPython(torch) ?? findPython([])
  if (python) process.env.REGROUP_TEST_PYTHON = python
  return python !== undefined && interpreterWith(python, modules) !== undefined
}

/**
 * Puts commands on `PATH`, from conda-forge if the machine lacks them.
 * @type {(name: string, commands: ReadonlyArray<string>, packages: ReadonlyArray<string>) => boolean}
 */
const provideCommands = (name, commands, packages) => {
  process.env.PATH += delimiter + local(name, "bin")
  if (!commands.every(onPath)) install(name, packages)
  return commands.every(onPath)
}

/** conda-forge's Prometheus has no promtool. Debian's has, and unpacking it needs no root and installs no service. */
const providePromtool = () => {
  process.env.PATH += delimiter + local("promtool/bin")
  if (!onPath("promtool") && onPath("apt-get")) {
    tell("Unpacking .tools/promtool from Debian's package; this happens once...")
    const unpack = `mkdir -p "$0/bin" && cd "$0" && apt-get download -qq prometheus &&
      dpkg-deb --fsys-tarfile prometheus_*.deb | tar -x -C bin --strip-components 3 ./usr/bin/promtool; rm -f "$0"/*.deb`
    step("sh", ["-c", unpack, local("promtool")])
  }
  return onPath("promtool")
}

/** @type {Record<string, { readonly remedy: string, readonly provide: () => boolean }>} */
const tools = {
  python: { remedy: "install Python 3.9 or later", provide: () => providePython([]) },
  torch: {
    remedy: "install micromamba, or set REGROUP_TEST_PYTHON to a Python with torch and numpy",
    provide: () => providePython(torch)
  },
  jupyter: {
    remedy: "add ipykernel and jupyter_client to the Python that has torch",
    provide: () => providePython([...torch, ...jupyter])
  },
  "old-torch": {
    remedy: "install micromamba, for Python 3.9 with torch 2.1",
    provide: () => {
      const present = () => interpreterWith(local("old-torch/bin/python"), torch) !== undefined
      if (!present()) install("old-torch", ["python=3.9", "pytorch-cpu=2.1", "numpy<2"])
      return present()
    }
  },
  frameworks: {
    remedy: "install micromamba, for torch 2.10 with transformers, Lightning and accelerate",
    provide: () => {
      const modules = ["transformers", "lightning", "accelerate", "torchdata"]
      const present = () => interpreterWith(local("frameworks/bin/python"), [...torch, ...modules]) !== undefined
      if (!present()) install("frameworks", ["python=3.12", "pytorch-cpu=2.10", ...modules])
      return present()
    }
  },
  etcd: {
    remedy: "install etcd and openssl, or micromamba",
    provide: () => provideCommands("etcd", ["etcd", "openssl"], ["etcd", "openssl"])
  },
  chromium: {
    remedy: "install Chromium (Debian: chromium)",
    provide: () => !!process.env.REGROUP_TEST_CHROMIUM || ["chromium", "chromium-browser", "google-chrome"].some(onPath)
  },
  promtool: { remedy: "install promtool (Debian: prometheus)", provide: providePromtool },
  linters: {
    remedy: "install micromamba or pip",
    provide: () => {
      const present = () => linters.every((name) => existsSync(local("python/bin", name)))
      if (!present()) installPython()
      return present()
    }
  },
  mounts: {
    remedy: "allow user namespaces, so that `unshare -Urm` can mount a tmpfs",
    provide: () => spawnSync("unshare", ["-Urm", "mount", "-t", "tmpfs", "tmpfs", root]).status === 0
  },
  namespaces: {
    remedy: "run as root on Linux, with iproute2 and nftables",
    provide: () => ["ip", "nft"].every(onPath) && spawnSync("unshare", ["-n", "-m", "-u", "true"]).status === 0
  },
  loop: {
    remedy: "run as root on Linux, with loop devices, e2fsprogs and util-linux",
    provide: () => ["mkfs.ext4", "fsfreeze"].every(onPath) && spawnSync("losetup", ["--find"]).status === 0
  },
  slurm: {
    remedy: "install Slurm (Debian: slurmctld slurmd slurm-client munge)",
    provide: () => ["slurmctld", "slurmd", "srun", "munged"].every(onPath)
  },
  kubernetes: {
    remedy: "install micromamba, or kube-apiserver, kube-controller-manager and kubectl",
    provide: () =>
      provideCommands(
        "kubernetes",
        ["kube-apiserver", "kube-controller-manager", "kubectl"],
        ["kubernetes-server", "kubernetes-client"]
      )
  }
}

/**
 * Provides these tools through this process's environment, and returns a loud notice of those that it could not.
 * @type {(names: ReadonlyArray<string>) => string | undefined}
 */
export const provide = (names) => {
  const missing = names.filter((name) => !tools[name].provide())
  process.env.REGROUP_TEST_MISSING = missing.join(",")
  if (missing.length === 0) return undefined
  const rule = "!".repeat(100)
  const title = inCi ? "FAILED: CI may skip nothing, and these are missing" : "SKIPPED: everything that needs these"
  return ["", rule, `${title}:`, ...missing.map((name) => `  ${name}: ${tools[name].remedy}`), rule, ""].join("\n")
}
