import { type ChildProcess, spawn } from "node:child_process"
import * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"
import { inheritedEnvironment } from "../../platform/secrets.js"
import { cleanerCommand } from "./sharedMemory.js"

/*
 * The supervisor cannot clean up after its own SIGKILL, so a shell in a session of its own does. It reads the job's
 * process groups from a pipe, which ends only when the supervisor does. Victims are stopped before they are killed, so
 * that none can fork, or orphan its children, in between.
 */
const script = `
trap '' HUP INT QUIT TERM USR1 USR2 PIPE
groups=' '
while read -r change group; do
  case $change$groups in
    +*) groups="$groups$group " ;;
    *" $group "*) groups="\${groups%% $group *} \${groups#* $group }" ;;
  esac
done
found=' '
cleaners=$(grep -lszE "$3" /proc/[0-9]*/cmdline)
collect() {
  case $found in *" $1 "*) return ;; esac
  case $cleaners in *"/$1/"*) return ;; esac
  kill -s STOP "$1" || return
  found="$found$1 " more=yes
  for file in /proc/"$1"/task/*/children; do
    children=
    read -r children < "$file"
    for child in $children; do collect "$child"; done
  done
}
for group in $groups; do kill -s STOP -- "-$group"; collect "$group"; done
for round in 1 2 3 4 5 6 7 8; do
  more=
  marked=$(grep -lsF "$1" /proc/[0-9]*/environ)
  writers=$(ls -ld /proc/[0-9]*/fd/[12] | grep -F " -> $2/" | sed 's| -> .*||; s|.* ||')
  for file in $marked $writers; do pid=\${file#/proc/}; collect "\${pid%%/*}"; done
  for group in $groups; do kill -s KILL -- "-$group"; done
  kill -s KILL $found
  for pid in $found; do set -- "$@" "/dev/shm/__KMP_REGISTERED_LIB_\${pid}_"*; done
  [ "$more" ] || break
  groups= found=' '
done
folder=$2
shift 3
rm -rf -- "$folder" "$@"
`

export interface Reaper {
  readonly add: (group: number) => void
  readonly remove: (group: number) => void
}

/**
 * If the supervisor dies, ends the groups added, all that carry `marker` or write into `folder`, and their descendants.
 * It leaves those that free shared memory to end by themselves. Then it removes `folder`.
 */
export const makeReaper = (marker: string, folder: string): Effect.Effect<Reaper, never, Scope.Scope> =>
  Effect.gen(function* () {
    const groups = new Set<number>()
    const start = (): ChildProcess => {
      const child = spawn("/bin/sh", ["-c", script, "regroup-reaper", marker, folder, cleanerCommand.source], {
        cwd: "/",
        env: { ...inheritedEnvironment(), QUOTING_STYLE: "literal", PATH: `${process.env.PATH}:/usr/bin:/bin` },
        detached: true,
        stdio: ["pipe", "ignore", "ignore"]
      })
      // Without a shell there are no pipes for the ranks either, and that failure is the one reported.
      child.on("error", () => {})
      child.stdin?.on("error", () => {})
      for (const group of groups) child.stdin?.write(`+ ${group}\n`)
      return child.on("exit", (_code, signal) => {
        if (signal !== null) shell = start()
      })
    }
    let shell = start()
    yield* Effect.addFinalizer(() =>
      Effect.async<void>((resume) => {
        shell.removeAllListeners("exit").on("exit", () => resume(Effect.void))
        if (!shell.kill("SIGKILL")) resume(Effect.void)
      })
    )
    return {
      add: (group) => {
        groups.add(group)
        shell.stdin?.write(`+ ${group}\n`)
      },
      remove: (group) => {
        if (groups.delete(group)) shell.stdin?.write(`- ${group}\n`)
      }
    }
  })
