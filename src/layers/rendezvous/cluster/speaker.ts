/** Of a job's nodes, one runs its hook and asks for its requeue. Each works out by itself whether it is that one. */
import type { Verdict } from "../../../services/Attempt.js"
import type { Job } from "./records.js"
import type { Role } from "./role.js"

/** The leader tells of an attempt's verdict. If the verdict is about its loss, the next node does. */
export const speaksOfVerdict = (nodeRank: number, { peers: [leader] }: Role, { outcome }: Verdict): boolean => {
  const error = outcome._tag === "Failed" ? outcome.error : undefined
  if (error?._tag === "NodeLostError" && error.ranks.includes(0)) return nodeRank === 1
  if (error?._tag === "StoreLostError" && nodeRank === 1) return leader?.loss() !== undefined
  return nodeRank === 0
}

/** The id of the node that tells of an end between attempts: the first member that has not left. */
export const firstStaying = ({ last, members, round }: Job): string | undefined => {
  const gone = new Set(last?.round === round ? [...last.dead, ...last.leaving] : [])
  return members.find(({ id }) => !gone.has(id))?.id
}
