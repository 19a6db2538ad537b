/**
 * Whether Slurm signals the ranks itself depends on the cluster's process tracker, which a job cannot read. So a shell
 * stands beside the ranks, in a session of its own like each of them, and says what it got.
 */
import { spawn } from "node:child_process"
import { createInterface } from "node:readline"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as Mailbox from "effect/Mailbox"
import type * as Scope from "effect/Scope"

/** A signal ends `read` as the end of input does. It answers each line with the signals that came since the last. */
const script = `
trap 'got="$got SIGUSR1" woken=1' USR1; trap 'got="$got SIGUSR2" woken=1' USR2
while :; do
  if read -r _; then echo "$got"; got=; elif [ -z "$woken" ]; then exit; else woken=; fi
done`

/** Slurm signals a step's processes one after the other, within this time. */
const spread = "100 millis"

/** Gives a way to ask whether the ranks have had a signal that this process got. Ask for one at a time. */
export const makeSentinel: Effect.Effect<(signal: string) => Effect.Effect<boolean>, never, Scope.Scope> = Effect.gen(
  function* () {
    const answers = yield* Mailbox.make<string>()
    const end = () => answers.unsafeDone(Exit.void)
    const { stdin, stdout } = yield* Effect.acquireRelease(
      Effect.sync(() =>
        spawn("/bin/sh", ["-c", script], { detached: true, stdio: ["pipe", "pipe", "ignore"] }).on("error", end)
      ),
      (child) => Effect.sync(() => child.stdin.destroy())
    )
    stdin.on("error", end)
    createInterface(stdout)
      .on("line", (line) => answers.unsafeOffer(line))
      .on("close", end)
    const got = new Set<string>()
    return Effect.fnUntraced(function* (signal) {
      yield* Effect.sleep(spread)
      stdin.write("\n")
      for (const name of (yield* Effect.orElseSucceed(answers.take, () => "")).split(" ")) got.add(name)
      return got.delete(signal)
    })
  }
)
