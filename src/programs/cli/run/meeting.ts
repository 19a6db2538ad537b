import * as Effect from "effect/Effect"
import type * as Layer from "effect/Layer"
import type * as Scope from "effect/Scope"
import type { JobError } from "../../../errors/job.js"
import * as LocalRendezvous from "../../../layers/rendezvous/LocalRendezvous.js"
import type { Journal } from "../../../services/Journal.js"
import type { Rendezvous } from "../../../services/Rendezvous.js"
import type { CommandError } from "../exit.js"
import type { Plan } from "./plan.js"

/** What the nodes settle before there is a run folder. */
export interface Meeting {
  /** The one name of the default run folder: the first node's `plan.runName`. */
  readonly runName: string
  /** On several nodes, a word that all of this job's nodes share, and no other job. */
  readonly instance?: string | undefined
  readonly layer: Layer.Layer<Rendezvous, never, Journal>
}

export const meet = (plan: Plan): Effect.Effect<Meeting, CommandError | JobError, Scope.Scope> => {
  const { runName, topology } = plan
  if (topology._tag === "OneNode")
    return Effect.succeed({ runName, layer: LocalRendezvous.layer({ master: topology }) })
  return Effect.flatMap(
    Effect.promise(() => import("./cluster.js")),
    ({ meetOthers }) => meetOthers(plan, topology)
  )
}
