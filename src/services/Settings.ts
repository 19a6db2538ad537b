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
