import type * as Layer from "effect/Layer"
import type { JobError } from "../../errors/job.js"
import type { Journal } from "../../services/Journal.js"
import type { Rendezvous } from "../../services/Rendezvous.js"
import { type HostedOptions, joinHosted } from "./hosted.js"
import { layerOf } from "./options.js"

export type Options = HostedOptions

/** A job on several nodes, with nothing to install. One of them holds its membership, and must not be lost. */
export const layer = (options: Options): Layer.Layer<Rendezvous, JobError, Journal> => layerOf(joinHosted(options))
