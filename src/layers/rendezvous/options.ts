import { randomBytes } from "node:crypto"
import { hostname } from "node:os"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import type * as Scope from "effect/Scope"
import { RendezvousRefusedError } from "../../errors/cluster.js"
import type { JobError } from "../../errors/job.js"
import type { Journal } from "../../services/Journal.js"
import type { Rendezvous } from "../../services/Rendezvous.js"
import { defaultSettings } from "../../services/Settings.js"
import type { NodeSettings } from "./cluster/backend.js"
import type { JoinedJob } from "./cluster/cluster.js"
import { keysOf } from "./cluster/records.js"
import { refusalWarner } from "./refusals.js"

/** What a job on several nodes needs, whatever its store. */
export interface ClusterOptions {
  /** The same on every node. It can be used again once its job has ended. */
  readonly jobId: string
  /** How many nodes the job runs on. Nodes beyond the maximum wait as spares. */
  readonly nodes: number | { readonly min: number; readonly max: number }
  /** This node's place among the nodes, if it must have a certain one. */
  readonly nodeRank?: number | undefined
  /** The address that this node advertises. By default, the one from which it reaches the store. */
  readonly address?: string | undefined
  /** Silence after which a node is lost. 10 seconds by default. */
  readonly nodeTimeout?: Duration.DurationInput | undefined
  /** How long to wait for the store, and for enough nodes. 15 minutes by default. */
  readonly startupTimeout?: Duration.DurationInput | undefined
  /** How long the first attempt waits for one more node, once it has the minimum. 3 seconds by default. */
  readonly lastCall?: Duration.DurationInput | undefined
  /** The restart schedule in words. Schedules cannot be compared, so nodes are refused if these differ. */
  readonly restartPolicy?: string | undefined
  /** The hosts that should come, so that a startup timeout can name those that did not. */
  readonly expectedHosts?: ReadonlyArray<string> | undefined
}

/** Options that the `regroup` command passes, and the public layers do not offer. */
export interface CommandOptions {
  readonly runName?: string | undefined
  /** Nodes with one role, or with none, count their `ROLE_RANK` together. */
  readonly role?: string | undefined
  readonly shutdownTimeout?: Duration.DurationInput | undefined
  readonly warn?: ((message: string) => Effect.Effect<void>) | undefined
}

/** A lease needs a finite lifetime, so longer and infinite timeouts are cut to this. */
const longestTimeout = Duration.toMillis("1 day")
const shortestTimeout = 100

export const finiteMillis = (duration: Duration.DurationInput): number =>
  Math.min(Duration.toMillis(duration), longestTimeout)

/** Checks the options and fills in their defaults. `store` has the defaults that depend on the kind of store. */
export const nodeSettings = (
  options: ClusterOptions & CommandOptions,
  store: { readonly prefix?: string | undefined; readonly timeout: (nodeTimeout: number) => number }
): Effect.Effect<NodeSettings, RendezvousRefusedError> =>
  Effect.suspend(() => {
    const { jobId, nodeRank, nodes } = options
    const { max: maxNodes, min: minNodes } = typeof nodes === "number" ? { min: nodes, max: nodes } : nodes
    const nodeTimeout = finiteMillis(options.nodeTimeout ?? "10 seconds")
    const refuse = (reason: string) => Effect.fail(new RendezvousRefusedError({ ranks: [], reason }))
    if (!Number.isInteger(minNodes) || !Number.isInteger(maxNodes) || minNodes < 1 || maxNodes < minNodes) {
      return refuse(`nodes must be whole numbers with 1 <= min <= max, not ${minNodes} and ${maxNodes}`)
    }
    if (nodeRank !== undefined && !(Number.isInteger(nodeRank) && nodeRank >= 0)) {
      return refuse(`nodeRank must be a whole number from 0, not ${nodeRank}`)
    }
    if (nodeTimeout < shortestTimeout)
      return refuse(`--node-timeout (nodeTimeout) must be at least ${shortestTimeout} ms`)
    const id = randomBytes(6).toString("hex")
    const storeTimeout = Math.max(nodeTimeout, store.timeout(nodeTimeout))
    const warn = options.warn ?? Effect.logWarning
    return Effect.succeed({
      id,
      jobId,
      nodeRank,
      key: randomBytes(18).toString("base64"),
      host: hostname(),
      pid: process.pid,
      keys: keysOf(store.prefix ?? "/regroup", jobId),
      terms: { minNodes, maxNodes, nodeTimeout, storeTimeout, restartPolicy: options.restartPolicy ?? "not named" },
      runName: options.runName ?? id,
      address: options.address,
      role: options.role,
      lastCall: Duration.toMillis(options.lastCall ?? "3 seconds"),
      startupTimeout: Duration.toMillis(options.startupTimeout ?? defaultSettings.startupTimeout),
      shutdownTimeout: finiteMillis(options.shutdownTimeout ?? 0),
      expectedHosts: options.expectedHosts ?? [],
      warn,
      onRefusal: refusalWarner(warn)
    })
  })

export const layerOf = (
  joining: Effect.Effect<JoinedJob, JobError, Scope.Scope>
): Layer.Layer<Rendezvous, JobError, Journal> => Layer.unwrapScoped(Effect.map(joining, ({ layer }) => layer))
