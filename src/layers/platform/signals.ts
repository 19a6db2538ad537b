import { constants } from "node:os"

/** Whether a signal mask from /proc has this signal. */
export const hasSignal = (mask: number, name: NodeJS.Signals): boolean =>
  ((mask >> (constants.signals[name] - 1)) & 1) === 1

export const isSignal = (name: string): name is NodeJS.Signals => Object.hasOwn(constants.signals, name)

/** Sends a signal to a process, or to a group if negative. False if there is none that we may signal. */
export const signal = (target: number, name: NodeJS.Signals | number): boolean => {
  try {
    return process.kill(target, name)
  } catch {
    return false
  }
}

/** Node starts a process with every signal at its default, so a shell sets them, and then becomes the command. */
export const ignoring = (signals: ReadonlyArray<string>, command: string, args: ReadonlyArray<string>) =>
  signals.length === 0
    ? ([command, args] as const)
    : ([
        "/bin/sh",
        ["-c", `trap '' ${signals.map((name) => name.slice(3)).join(" ")}; exec "$@"`, "sh", command, ...args]
      ] as const)
