import type * as Layer from "effect/Layer"
import type { JobError } from "../../errors/job.js"
import type { Journal } from "../../services/Journal.js"
import type { Rendezvous } from "../../services/Rendezvous.js"
import { type EtcdOptions, joinWithEtcd } from "./etcd.js"
import { layerOf } from "./options.js"

export type Options = EtcdOptions

/** A job on several nodes, any of which may be lost. etcd holds its membership. */
export const layer = (options: Options): Layer.Layer<Rendezvous, JobError, Journal> => layerOf(joinWithEtcd(options))
