import { existsSync, readdirSync, rmSync, watch } from "node:fs"
import * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"
import { filesOf, processInfo, readLink } from "../../platform/procfs.js"

/* The files that libraries keep in /dev/shm, and leave there when their process is killed. */

const folder = "/dev/shm"

/** torch's tensors, and the marker of LLVM's and Intel's OpenMP. The first group is the same for one maker's files. */
const namedAfterMaker = /^((?:torch|__KMP_REGISTERED_LIB)_(\d+))_[\d_]+$/

/** An argument of the processes that free shared memory once its users are gone: torch's, and multiprocessing's. */
export const cleanerCommand = /^torch_shm_manager$|^from [a-z_.]+resource_tracker import main/

export interface SharedMemory {
  /** Notes which new files the job's processes hold, which cannot be told once they have ended. */
  readonly claim: () => void
  /** Removes the files that the job's processes have left: those claimed, and those named after one of `pids`. */
  readonly free: (pids: ReadonlySet<number>) => void
  /** Whether there are tensors that may be the job's, and that only `torch_shm_manager` can tell from another's. */
  readonly holdsTensors: () => boolean
}

interface Processes {
  readonly has: (pid: number) => boolean
  readonly list: () => Iterable<number>
}

const list = (): ReadonlyArray<string> => {
  try {
    return readdirSync(folder)
  } catch {
    return []
  }
}

/**
 * Containers under `--ipc=host` share the folder, and each has its own process with a given pid. The kernel's first
 * namespaces have fixed numbers.
 */
const pidsAreAmbiguous = () =>
  readLink("/proc/self/ns/ipc") === "ipc:[4026531839]" && readLink("/proc/self/ns/pid") !== "pid:[4026531836]"

const isAlive = (pid: number | undefined) => pid !== undefined && processInfo(pid) !== undefined

/** Files with one key have one owner. Those without a key are the script's own affair. */
const parse = (name: string): { readonly key: string; readonly maker?: number } | undefined => {
  const [, key, maker] = namedAfterMaker.exec(name) ?? []
  if (key !== undefined) return { key, maker: Number(maker) }
  return name.startsWith("nccl-") ? { key: name } : undefined
}

/** A loader makes and removes files for each batch. After this many such events the watch rests. */
const flood = { events: 100, rest: "250 millis" } as const

/**
 * The kernel tells of a new file before its maker holds it, and a busy machine can keep the maker waiting there. So a
 * file is another's only after this many looks, with pauses that double.
 */
const looks = { count: 6, firstPauseMillis: 50 } as const

/** Claims files as they appear, so that those of a process that dies without warning are known too. */
const watchFolder = (claim: (names?: ReadonlyArray<string>) => void, isUnknown: (name: string) => boolean) =>
  Effect.async<void>((resume) => {
    let events = 0
    const timers = new Set<NodeJS.Timeout>()
    const close = () => {
      watcher.close()
      timers.forEach(clearTimeout)
    }
    const end = () => {
      close()
      resume(Effect.void)
    }
    const look = (name: string, pause: number) => {
      if (!isUnknown(name)) return
      claim([name])
      if (isUnknown(name)) timers.add(setTimeout(look, pause, name, 2 * pause).unref())
    }
    const watcher = watch(folder, { persistent: false }, (_, name) => {
      if (name !== null) look(name, looks.firstPauseMillis)
      if (++events === flood.events) end()
    }).on("error", end)
    claim()
    return Effect.sync(close)
  }).pipe(
    // Without inotify, a look after each rest will do.
    Effect.catchAllDefect(() => Effect.sync(() => claim())),
    Effect.zipRight(Effect.sleep(flood.rest)),
    Effect.forever
  )

export const makeSharedMemory = Effect.fnUntraced(function* (
  processes: Processes
): Effect.fn.Return<SharedMemory, never, Scope.Scope> {
  const older = new Set(list())
  const ambiguous = pidsAreAmbiguous()
  const newFiles = (names = list()) =>
    names.flatMap((name) => {
      const parsed = older.has(name) ? undefined : parse(name)
      return parsed === undefined ? [] : [{ name, ...parsed }]
    })
  /** By key, the job's process that the files belong to. It is undefined for files that are another's. */
  const owners = new Map<string, number | undefined>()
  /** By key, how often a file was found with nobody holding it. */
  const misses = new Map<string, number>()

  /** A shared machine may have thousands of files there, so one that has just appeared is claimed without a listing. */
  const claim = (names?: ReadonlyArray<string>) => {
    let holders: ReadonlyMap<string, number> | undefined
    const holderOf = (name: string) => {
      // Parents are listed first, and are to win: a child has their files from its fork to its exec.
      holders ??= new Map(
        [...processes.list()].reverse().flatMap((pid) => filesOf(pid).map((file) => [file, pid] as const))
      )
      return holders.get(`${folder}/${name}`)
    }
    const files = newFiles(names)
    for (const { key, maker, name } of files) {
      if (owners.has(key)) continue
      const owner = maker === undefined ? holderOf(name) : !ambiguous && processes.has(maker) ? maker : undefined
      const missed = (misses.get(key) ?? 0) + 1
      if (owner === undefined && maker === undefined && missed < looks.count) misses.set(key, missed)
      else owners.set(key, owner)
    }
    if (names !== undefined) return
    // A pid may go to a stranger, so its maker is forgotten with the last of its files.
    const keys = new Set(files.map(({ key }) => key))
    for (const [key, owner] of owners) if (!keys.has(key) && !isAlive(owner)) owners.delete(key)
    for (const key of misses.keys()) if (!keys.has(key)) misses.delete(key)
  }
  const isUnknown = (name: string) => {
    const key = parse(name)?.key
    return key !== undefined && !owners.has(key) && existsSync(`${folder}/${name}`)
  }
  yield* Effect.forkScoped(Effect.interruptible(watchFolder(claim, isUnknown)))

  return {
    claim,
    free: (pids) => {
      // A marker's name holds only a pid and a user, so the next process with that pid makes the same file.
      for (const pid of pids) older.delete(`__KMP_REGISTERED_LIB_${pid}_${process.getuid?.()}`)
      for (const { key, maker, name } of newFiles()) {
        const owner = maker !== undefined && !ambiguous && pids.has(maker) ? maker : owners.get(key)
        if (owner === undefined) continue
        if (maker === undefined ? filesOf(owner).includes(`${folder}/${name}`) : isAlive(owner)) continue
        try {
          rmSync(`${folder}/${name}`)
        } catch {
          // Its own cleaner was quicker, or it is another user's.
        }
      }
    },
    holdsTensors: () => newFiles().some(({ key, maker }) => key.startsWith("torch") && (ambiguous || !isAlive(maker)))
  }
})
