import { Schema } from "effect"

export class TooLarge extends Schema.TaggedError<TooLarge>()("TooLarge", { most: Schema.Number }) {}

/** How many primes are there below `limit`? Answering it twice does no harm, so it may be retried. */
export class CountPrimes extends Schema.TaggedRequest<CountPrimes>()("CountPrimes", {
  payload: { limit: Schema.NonNegativeInt },
  success: Schema.Number,
  failure: TooLarge
}) {}
