import { expect, it } from "@effect/vitest"
import { Effect, Fiber, TestClock } from "effect"
import { claimFiles } from "../../src/layers/checkpoint-store/claim.js"
import { makeClaimant } from "../../src/layers/platform/claims.js"
import { inMemory, intercept } from "./support.js"

it.scoped("a job can claim its folder again while it is renewing its claim", () =>
  Effect.gen(function* () {
    const { directory, storage } = inMemory()
    const slow = intercept(storage, (name) => Effect.sleep(name === "rename" ? 1000 : 0))
    const { claim } = yield* makeClaimant(claimFiles({ directory, storage: slow }), undefined)
    // The first claim takes 1 s, and its renewal is under way from 4 s to 5 s.
    const claims = yield* Effect.fork(Effect.all([claim, Effect.delay(claim, 3500)]))
    yield* TestClock.adjust("10 seconds")
    expect(yield* Fiber.join(claims)).toMatchObject([{ _tag: "Right" }, { _tag: "Right" }])
  })
)
