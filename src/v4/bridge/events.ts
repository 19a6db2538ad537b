import type * as Stream3 from "effect/Stream"
import * as Stream from "effect4/Stream"
import type * as Core from "../../index.js"
import type { JournalEntry } from "../events.js"
import { dataFromCore } from "./nativeErrors.js"
import { streamFromCore } from "./streams.js"

export const eventsFromCore = (events: Stream3.Stream<Core.JournalEntry>): Stream.Stream<JournalEntry> =>
  // The type replaces durations and errors just as `dataFromCore` does.
  Stream.map(streamFromCore(events), (entry) => dataFromCore(entry) as JournalEntry)
