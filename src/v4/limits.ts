/** Declared here, since an application of Effect 4 cannot read the core's declarations. */
import * as Core from "../services/protocol/collective.js"

/** The most that one round, request or result may carry as encoded text. */
export const maxPayloadBytes: number = Core.maxPayloadBytes

/** The most that one rank may give to a collective in typed arrays. */
export const maxArrayBytes: number = Core.maxArrayBytes
