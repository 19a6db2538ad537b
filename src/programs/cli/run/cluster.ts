/** Turns the rendezvous flags into a meeting with the other nodes. A job on one node never loads this. */

import * as Config from "effect/Config"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import type * as Scope from "effect/Scope"
import type { JobError } from "../../../errors/job.js"
import type { WorkerGroupStartupTimeoutError } from "../../../errors/worker.js"
import { liveAgents } from "../../../layers/journal/agents.js"
import { readText } from "../../../layers/platform/files.js"
import { joinWithEtcd } from "../../../layers/rendezvous/etcd.js"
import { joinHosted } from "../../../layers/rendezvous/hosted.js"
import type { ClusterOptions, CommandOptions } from "../../../layers/rendezvous/options.js"
import type { Journal } from "../../../services/Journal.js"
import { Rendezvous } from "../../../services/Rendezvous.js"
import type { JobSettings } from "../../../services/Settings.js"
import { type CommandError, UsageError } from "../exit.js"
import { expandHostlist } from "./hostlist.js"
import type { Plan } from "./plan.js"
import { warn } from "./say.js"
import type { Topology } from "./topology.js"

/** What the nodes settle before there is a run folder. */
export interface Meeting {
  /** The one name of the default run folder: the first node's `plan.runName`. */
  readonly runName: string
  /** On several nodes, a word that all of this job's nodes share, and no other job. */
  readonly instance?: string | undefined
  readonly layer: Layer.Layer<Rendezvous, never, Journal>
}

/** The restart settings in words. Nodes compare this text, and one that differs is refused. */
const restartPolicy = ({ fatalExitCodes, restart, restartBackoff, restartWindow }: JobSettings) => {
  const seconds = (time: Duration.Duration) => (Duration.isFinite(time) ? `${Duration.toSeconds(time)}s` : "off")
  return [
    `--max-restarts ${restart}`,
    `--restart-window ${seconds(restartWindow)}`,
    `--restart-backoff ${seconds(restartBackoff)}`,
    ...(fatalExitCodes.length === 0 ? [] : [`--fatal-exit-codes ${[...new Set(fatalExitCodes)].sort((a, b) => a - b)}`])
  ].join(" ")
}

const commonOptions = ({ flags, rendezvousConf, runId, runName, settings }: Plan): ClusterOptions & CommandOptions => ({
  jobId: runId,
  nodes: flags.nnodes,
  address: flags.localAddr,
  nodeTimeout: flags.nodeTimeout,
  startupTimeout: settings.startupTimeout,
  shutdownTimeout: settings.shutdownTimeout,
  lastCall: rendezvousConf.last_call_timeout,
  restartPolicy: restartPolicy(settings),
  expectedHosts: expandHostlist(process.env.SLURM_STEP_NODELIST ?? ""),
  runName,
  role: flags.role === "default" ? undefined : flags.role,
  warn
})

const readPem = (key: string, file: string | undefined) =>
  Effect.try({
    try: () => (file === undefined ? undefined : readText(file)),
    catch: (error) =>
      new UsageError({
        message: `${key} in --rdzv-conf cannot be read: ${error instanceof Error ? error.message : error}`
      })
  })

export const etcdOptions = Effect.fnUntraced(function* (
  conf: Plan["rendezvousConf"],
  { endpoints }: Extract<Topology, { _tag: "Etcd" }>
) {
  const pems = yield* Effect.all({
    ca: readPem("cacert", conf.cacert ?? conf.ca_cert),
    cert: readPem("cert", conf.cert ?? conf.ssl_cert),
    key: readPem("key", conf.key ?? conf.ssl_cert_key)
  })
  const schemes = new Set([conf.protocol, ...endpoints.map(({ scheme }) => scheme)])
  if (Object.values(pems).some((pem) => pem !== undefined)) schemes.add("https")
  if (schemes.has("http") && schemes.has("https")) {
    return yield* new UsageError({ message: "--rdzv-endpoint and --rdzv-conf ask for both http and TLS: choose one." })
  }
  if ((pems.cert === undefined) !== (pems.key === undefined) && !pems.cert?.includes("PRIVATE KEY")) {
    return yield* new UsageError({ message: "a client certificate needs both cert and key in --rdzv-conf." })
  }
  // A password on the command line would show in every user's process list.
  const noPassword = new UsageError({ message: "user in --rdzv-conf needs its password in REGROUP_ETCD_PASSWORD." })
  const password = Effect.mapError(Config.redacted("REGROUP_ETCD_PASSWORD"), () => noPassword)
  return {
    endpoints: endpoints.map(({ host, port }) => ({ host, port })),
    tls: schemes.has("https") ? { ...pems, key: pems.key ?? pems.cert } : undefined,
    credentials: conf.user === undefined ? undefined : { user: conf.user, password: yield* password },
    prefix: conf.etcd_prefix,
    storeTimeout: conf.store_timeout
  }
})

/**
 * When the nodes do not meet in time, the job is still run, only to fail at once: that puts the error in the run folder
 * that the user named. It is not done if other nodes are using that folder.
 */
const failInRunFolder = Effect.fnUntraced(function* (
  { runId, runName, settings: { runDir } }: Plan,
  error: WorkerGroupStartupTimeoutError
) {
  if (runDir === undefined) return yield* error
  const agents = yield* Effect.mapError(liveAgents(runDir), () => error)
  if (agents.length > 0) return yield* error
  const meeting: Meeting = {
    runName,
    instance: `unmet ${runId}`,
    layer: Layer.succeed(Rendezvous, { join: () => Effect.fail(error) })
  }
  return meeting
})

export const meetOthers = (
  plan: Plan,
  topology: Exclude<Topology, { _tag: "OneNode" }>
): Effect.Effect<Meeting, CommandError | JobError, Scope.Scope> =>
  Effect.gen(function* () {
    const { flags, rendezvousConf } = plan
    return yield* topology._tag === "Etcd"
      ? joinWithEtcd({ ...commonOptions(plan), ...(yield* etcdOptions(rendezvousConf, topology)) })
      : joinHosted({
          ...commonOptions(plan),
          endpoint: { host: topology.host, port: topology.port },
          nodeRank: topology.nodeRank,
          isHost: rendezvousConf.is_host,
          secret: flags.noAuth ? false : undefined
        })
  }).pipe(Effect.catchTag("WorkerGroupStartupTimeoutError", (error) => failInRunFolder(plan, error)))
