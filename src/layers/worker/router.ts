import * as Effect from "effect/Effect"
import type { SupervisorMessage } from "../../services/Protocol.js"
import type { WorkerLink } from "../../services/WorkerLink.js"

type Handler = (message: SupervisorMessage) => Effect.Effect<void>

/** Hands each of the supervisor's messages to the services that have asked for its kind. */
export const makeRouter = (): { readonly on: WorkerLink["Type"]["on"]; readonly route: Handler } => {
  const handlers = new Map<string, Handler>()
  // A handler is stored under its own tag, so it only ever gets that kind of message.
  const on: WorkerLink["Type"]["on"] = (tag, handler) =>
    Effect.sync(() => {
      const [before, added] = [handlers.get(tag), handler as Handler]
      handlers.set(tag, before ? (message) => Effect.flatMap(before(message), () => added(message)) : added)
    })
  return { on, route: (message) => handlers.get(message._tag)?.(message) ?? Effect.void }
}
