import * as Schema from "effect/Schema"
import { Ranks } from "./fields.js"

/** Too few devices. It is never retried. */
export class InsufficientClusterResourcesError extends Schema.TaggedError<InsufficientClusterResourcesError>()(
  "InsufficientClusterResourcesError",
  {
    ranks: Ranks,
    needed: Schema.NonNegativeInt,
    available: Schema.NonNegativeInt,
    reason: Schema.optional(Schema.String)
  }
) {
  override get message(): string {
    return `too few devices: ${this.needed} needed, ${this.available} available${this.reason === undefined ? "" : `; ${this.reason}`}`
  }
}

/** A rank table is unreadable or invalid. */
export class RankTableError extends Schema.TaggedError<RankTableError>()("RankTableError", {
  ranks: Ranks,
  file: Schema.String,
  /** The JSON path of the fault: `$.server_list[0].device`. */
  path: Schema.String,
  reason: Schema.String
}) {
  override get message(): string {
    return `${this.file}: ${this.path}: ${this.reason}`
  }
}

export const DeviceError = Schema.Union(InsufficientClusterResourcesError, RankTableError)
export type DeviceError = typeof DeviceError.Type
export const isDeviceError: (value: unknown) => value is DeviceError = Schema.is(DeviceError)
