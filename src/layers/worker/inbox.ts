import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as Mailbox from "effect/Mailbox"
import * as Option from "effect/Option"
import type { SupervisorMessage } from "../../services/Protocol.js"
import type { Inbox, Release } from "../../services/WorkerLink.js"

/** An inbox with its other end, which is plain synchronous code for Node's callbacks. */
export interface OpenInbox extends Inbox {
  readonly deliver: (message: SupervisorMessage) => void
  readonly end: () => void
}

export const makeInbox: Effect.Effect<OpenInbox> = Effect.map(Mailbox.make<SupervisorMessage>(), (mailbox) => {
  let shortcut: ((release: Release) => void) | undefined
  return {
    take: mailbox.take,
    shortcut: (handler) => {
      shortcut = handler
    },
    deliver: (message) => {
      if (shortcut !== undefined && message._tag === "Release" && Option.getOrNull(mailbox.unsafeSize()) === 0) {
        shortcut(message)
      } else mailbox.unsafeOffer(message)
    },
    end: () => void mailbox.unsafeDone(Exit.void)
  }
})
