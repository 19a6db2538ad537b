import * as Duration3 from "effect/Duration"
import * as Duration from "effect4/Duration"

export const durationFromCore = (duration: Duration3.Duration): Duration.Duration =>
  Duration.millis(Duration3.toMillis(duration))

/** In milliseconds, which keep the sign that the core's own Duration would lose. */
export const durationToCore = (input: Duration.Input): number => Duration.toMillis(Duration.fromInputUnsafe(input))

/** The same options, with the named durations as the core's. The compiler finds any that a caller does not name. */
export const withCoreDurations = <K extends string, T extends { readonly [Key in K]?: Duration.Input | undefined }>(
  options: T,
  ...keys: ReadonlyArray<K>
) => {
  const given = keys.flatMap((key) => (options[key] === undefined ? [] : [[key, durationToCore(options[key])]]))
  return { ...options, ...Object.fromEntries(given) } as {
    readonly [Key in keyof T]: Key extends K ? number : T[Key]
  }
}
