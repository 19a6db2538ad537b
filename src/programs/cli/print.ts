import * as Effect from "effect/Effect"

/** Writes to standard output, and succeeds with whether anyone is still reading. */
export const print = (text: string): Effect.Effect<boolean> =>
  Effect.async<boolean>((resume) => void process.stdout.write(text, (error) => resume(Effect.succeed(!error))))
