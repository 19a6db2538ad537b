import * as LogLevel3 from "effect/LogLevel"
import type * as LogLevel from "effect4/LogLevel"

export const levelFromCore = ({ _tag }: LogLevel3.LogLevel): LogLevel.LogLevel => (_tag === "Warning" ? "Warn" : _tag)

export const levelToCore = (level: LogLevel.LogLevel): LogLevel3.LogLevel =>
  LogLevel3.fromLiteral(level === "Warn" ? "Warning" : level)
