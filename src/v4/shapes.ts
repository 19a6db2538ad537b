/**
 * The core's data types, with a parameter wherever they hold one of Effect's. Effect 3's declarations do not ship, so
 * the build writes each export of this file out in full.
 */
import type * as Duration3 from "effect/Duration"
import type * as Core from "../index.js"
import type * as CoreLaunch from "../programs/launch/options.js"
import type * as CoreTesting from "../testing.js"

type Data<T, Duration, JobError> = T extends Duration3.Duration
  ? Duration
  : T extends Core.JobError
    ? JobError
    : T extends ReadonlyArray<infer Item>
      ? ReadonlyArray<Data<Item, Duration, JobError>>
      : T extends object
        ? { readonly [K in keyof T]: Data<T[K], Duration, JobError> }
        : T

type Options<T, Time> = {
  readonly [K in keyof T]: unknown extends T[K]
    ? T[K]
    : Duration3.Duration extends T[K]
      ? Exclude<T[K], Duration3.DurationInput> | Time
      : T[K]
}

type ErrorClass = Extract<(typeof Core)[keyof typeof Core], { readonly _tag: string; readonly fields: object }>

/** The fields of each error, by its tag. */
export type ErrorFields<Duration> = {
  readonly [Class in ErrorClass as Class["_tag"]]: {
    readonly [K in keyof Class["Type"] as K & keyof Class["fields"]]: Data<Class["Type"][K], Duration, never>
  }
}

export type EncodedErrors = { readonly [Class in ErrorClass as Class["_tag"]]: Class["Encoded"] }

export type JobEvent<Duration, JobError> = Data<Core.JobEvent, Duration, JobError>

/** The options of `launch` that are plain data. */
export type Settings<Time> = Options<
  Omit<CoreLaunch.LaunchInputs<unknown, never, never, never, never>, "restart" | "rendezvous" | "observe">,
  Time
>

export type CheckpointOptions = Core.CheckpointOptions
export type WorkerProgram = Core.WorkerProgram
export type RecoveryMode = Core.RecoveryMode
export type Readiness = Core.Readiness
export type Metrics = Core.Metrics
export type ReduceOp = Core.ReduceOp
export type NumericArray = Core.NumericArray
export type SaveOptions = Core.SaveOptions
export type CheckpointInfo = Omit<Core.Checkpoint, "read" | "readString">
export type BackoffOptions<Time> = Options<Core.Restart.BackoffOptions, Time>
export type StreamOptions<Time> = Options<Core.ThreadDeviceStream.Options, Time>
export type HostedOptions<Time> = Options<Omit<Core.HostedRendezvous.Options, "secret">, Time>
export type EtcdOptions<Time> = Options<Omit<Core.EtcdRendezvous.Options, "credentials" | "tls">, Time>

export type Target = CoreTesting.Faults.Target
export type When<Time> = Options<CoreTesting.Faults.When, Time>
export type Fault<Time> = Options<CoreTesting.Faults.Fault, Time>
export type Simulation = CoreTesting.Simulation
