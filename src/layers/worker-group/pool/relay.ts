import * as Effect from "effect/Effect"
import type * as Mailbox from "effect/Mailbox"
import * as Option from "effect/Option"
import type * as Scope from "effect/Scope"
import type { WorkerEvent } from "../../../services/WorkerGroup.js"

/** Past this many events that the watchdog has not read, the next ones stay with the group, which slows its ranks. */
const maxUnread = 4096

export const unreadIn = (events: Mailbox.Mailbox<WorkerEvent>): number => Option.getOrElse(events.unsafeSize(), () => 0)

/** Passes a group's events on, in order, until the scope closes. */
export const relay = (
  from: Mailbox.Mailbox<WorkerEvent>,
  pass: (event: WorkerEvent) => void,
  unread: () => number
): Effect.Effect<void, never, Scope.Scope> =>
  Effect.suspend(() => {
    let open = true
    const passAll = Effect.map(from.takeAll, ([events, done]) => {
      open = !done
      for (const event of events) pass(event)
    })
    const body = () => (unread() > maxUnread ? Effect.sleep("1 millis") : passAll)
    return Effect.whileLoop({ while: () => open, body, step: () => {} })
  }).pipe(Effect.interruptible, Effect.forkScoped, Effect.asVoid)
