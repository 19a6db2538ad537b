import * as Duration from "effect/Duration"

/** The deadlines and rules of a job. An infinite duration turns one off. */
export interface Settings {
  /** How often a worker process gives a sign of life and runs its health checks. */
  readonly monitorInterval: Duration.Duration
  /** After this long, late and silent ranks are named in a warning. */
  readonly hangWarn: Duration.Duration
  readonly collectiveTimeout: Duration.Duration
  readonly startupTimeout: Duration.Duration
  readonly initTimeout: Duration.Duration
  readonly healthCheckTimeout: Duration.Duration
  readonly progressTimeout: Duration.Duration
  readonly outputTimeout: Duration.Duration
  /** The one grace period between asking the workers to stop and forcing them. */
  readonly shutdownTimeout: Duration.Duration
  readonly fatalExitCodes: ReadonlyArray<number>
}

/** `launch` also reads each from `Config`, as `REGROUP_HANG_WARN` for `hangWarn`. `Duration.infinity` is off. */
export interface Timeouts {
  /** How often health checks run, and a worker process gives a sign of life. 1 second by default. */
  readonly monitorInterval?: Duration.DurationInput | undefined
  /** When to name late and silent ranks in a warning. 60 seconds by default. */
  readonly hangWarn?: Duration.DurationInput | undefined
  /** How long a round may wait for its last rank. Off by default. */
  readonly collectiveTimeout?: Duration.DurationInput | undefined
  /** How long the ranks may take to be ready. 15 minutes by default. */
  readonly startupTimeout?: Duration.DurationInput | undefined
  /** How long a rank may give no sign of life. Off by default. */
  readonly healthCheckTimeout?: Duration.DurationInput | undefined
  /** How long a rank may neither report nor finish a collective. Off by default. */
  readonly progressTimeout?: Duration.DurationInput | undefined
  /** The grace period between asking the workers to stop and forcing them. 30 seconds by default. */
  readonly shutdownTimeout?: Duration.DurationInput | undefined
}

export const defaultSettings: Settings = {
  monitorInterval: Duration.seconds(1),
  hangWarn: Duration.seconds(60),
  collectiveTimeout: Duration.infinity,
  startupTimeout: Duration.minutes(15),
  initTimeout: Duration.infinity,
  healthCheckTimeout: Duration.infinity,
  progressTimeout: Duration.infinity,
  outputTimeout: Duration.infinity,
  shutdownTimeout: Duration.seconds(30),
  fatalExitCodes: []
}
