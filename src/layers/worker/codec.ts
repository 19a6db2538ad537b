import * as Either from "effect/Either"
import * as Schema from "effect/Schema"
import { SupervisorMessage, WorkerMessage } from "../../services/Protocol.js"
import { isJoinChunk, isPlainJoin, isPlainRelease, isReleaseChunk } from "../../services/protocol/collective.js"
import { isPlainAlive } from "../../services/protocol/lifecycle.js"
import { isSnapshotChunk, isStoreSnapshotChunk } from "../../services/protocol/snapshot.js"
import { toWritten, type Written } from "../platform/frames.js"

export interface FrameCodec<Message> {
  readonly encode: (message: Message, attempt: number) => Written
  /** The message of a parsed frame, or why it has none. */
  readonly decode: (frame: unknown) => Either.Either<{ readonly attempt: number; readonly message: Message }, string>
}

/** Frames of a protocol's messages, with `attempt` beside their own fields. Those that `isPlain` knows skip the schema. */
export const frameCodec = <Message extends object, Encoded extends object>(
  schema: Schema.Schema<Message, Encoded>,
  isPlain?: (value: unknown) => value is NoInfer<Message>
): FrameCodec<Message> => {
  const encode = Schema.encodeSync(schema)
  const decode = Schema.decodeUnknownEither(schema)
  return {
    encode: (message, attempt) => toWritten({ attempt, ...(isPlain?.(message) ? message : encode(message)) }),
    decode: (frame) => {
      if (typeof frame !== "object" || frame === null || !("attempt" in frame) || typeof frame.attempt !== "number") {
        return Either.left("a frame has no attempt number")
      }
      const decoded = isPlain?.(frame) ? Either.right(frame) : decode(frame)
      if (Either.isRight(decoded)) return Either.right({ attempt: frame.attempt, message: decoded.right })
      // Schema's own message would quote the frame, which may be huge.
      const tag = "_tag" in frame && typeof frame._tag === "string" ? frame._tag.slice(0, 40) : ""
      return Either.left(`a frame with the tag ${JSON.stringify(tag)} is not a valid message`)
    }
  }
}

export const fromWorker: FrameCodec<WorkerMessage> = frameCodec(
  WorkerMessage,
  (frame) => isPlainJoin(frame) || isPlainAlive(frame) || isJoinChunk(frame) || isStoreSnapshotChunk(frame)
)
export const toWorker: FrameCodec<SupervisorMessage> = frameCodec(
  SupervisorMessage,
  (frame) => isPlainRelease(frame) || isReleaseChunk(frame) || isSnapshotChunk(frame)
)
