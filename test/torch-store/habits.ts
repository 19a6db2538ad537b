import { join } from "node:path"
import { expect } from "vitest"
import { root } from "../support/job.js"
import { exitCodes, nodes, reservePort } from "../support/nodes.js"

/** See habits.py. The first comes again, to find the store empty. */
const habits = [
  ...["client", "client", "own_server", "given_port", "without_rank_0", "same_answers", "unknown_torch"],
  ...["other_port", "other_variables", "other_address", "other_server", "busy_port"],
  ...["folds", "folds_on_other_port", "folds_on_kept_store", "folds_on_given_store", "stages"]
]

/** One job of three ranks plays every habit. `sizes` has each node's number of ranks. */
export const playHabits = async (interpreter: string, sizes: ReadonlyArray<number>) => {
  const [port, other] = [await reservePort(), await reservePort()]
  const restarts = [`--max-restarts=${habits.length - 1}`, "--warm=on", "--node-timeout=10m"]
  const job = nodes([`--nnodes=${sizes.length}`, `--master-port=${port}`, ...restarts])
  const env = { PYTHON_EXEC: interpreter, GIVEN_PORT: `${port}`, OTHER_PORT: `${other}`, GLOO_SOCKET_IFNAME: "lo" }
  const program = [join(root, "test/torch-store/habits.py"), ...habits]
  const agents = sizes.map((size, rank) =>
    job.agent([`--node-rank=${rank}`, `--nproc-per-node=${size}`], { env, program })
  )
  const codes = await exitCodes(agents)
  const attempts = agents[0]?.result().attempts
  for (const [index, habit] of habits.slice(0, -1).entries())
    expect.soft(attempts[index]?.failure, habit).toMatchObject({ ranks: [2], code: 9 })
  expect(codes).toEqual(sizes.map(() => 0))
}
