import type { WorkerMessage } from "../../../services/Protocol.js"

/** The first release of the Python package did not say which it was. */
const first = { running: "0.1.0", installed: undefined }

const cut = (version: string) => version.slice(0, 40)

/** A warning, if this is the `Hello` of a rank that has another release of the Python package than the supervisor's. */
export const versionMismatch = (own: string, rank: number, message: WorkerMessage): string | undefined => {
  if (message._tag !== "Hello" || message.client !== "python") return undefined
  const { installed, running } = message.package ?? first
  const remedy = "Install both from one release"
  if (running !== own) {
    return `rank ${rank} runs version ${cut(running)} of the Python package regroup, but the supervisor is version ${own}. ${remedy}`
  }
  return installed === undefined || installed === own
    ? undefined
    : `rank ${rank}'s Python has version ${cut(installed)} of the package regroup, but the supervisor is version ${own}, and gives the ranks its own copy. ${remedy}`
}
