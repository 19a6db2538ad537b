/**
 * The core's data types, with Effect 4's durations. An application of Effect 4 cannot read the core's declarations, so
 * each is taken from a constant whose type is inferred: the compiler writes that out in full.
 */
import type * as Duration3 from "effect/Duration"
import type * as Duration from "effect4/Duration"
import type * as Core from "../index.js"
import type * as CoreLaunch from "../programs/launch/options.js"
import type * as CoreTesting from "../testing.js"

/** What Regroup gives out. Its keys are made anew, or the compiler would copy a field's type as the core spells it. */
type Data<T, JobError = never> = T extends Duration3.Duration
  ? Duration.Duration
  : T extends Core.JobError
    ? JobError
    : T extends ReadonlyArray<infer Item>
      ? ReadonlyArray<Data<Item, JobError>>
      : T extends URL
        ? URL
        : T extends object
          ? { readonly [K in keyof T as `${K & string}`]: Data<T[K], JobError> }
          : T

/** What Regroup takes. */
type Options<T, Without = never> = T extends unknown
  ? {
      readonly [K in keyof T as Exclude<K, Without>]: unknown extends T[K]
        ? T[K]
        : Duration3.Duration extends T[K]
          ? Exclude<T[K], Duration3.DurationInput> | Duration.Input
          : Data<T[K]>
    }
  : never

type ErrorClass = Extract<(typeof Core)[keyof typeof Core], { readonly _tag: string; readonly fields: object }>

declare const typed: <T>() => T

const shapes = {
  errorFields:
    typed<{
      readonly [Class in ErrorClass as Class["_tag"]]: Data<
        Pick<Class["Type"], keyof Class["Type"] & keyof Class["fields"]>
      >
    }>(),
  encodedErrors: typed<{ readonly [Class in ErrorClass as Class["_tag"]]: Data<Class["Encoded"]> }>(),
  event: <JobError>() => typed<Data<Core.JobEvent, JobError>>(),
  status: typed<Data<Core.JobStatus>>(),
  settings:
    typed<
      Options<CoreLaunch.LaunchInputs<unknown, never, never, never, never>, "restart" | "rendezvous" | "observe">
    >(),
  processSettings: typed<Options<Core.ProcessLaunchOptions<never, never>, "success" | "error" | "output">>(),
  program: typed<Data<Core.WorkerProgram>>(),
  outputLine: typed<Data<Core.OutputLine>>(),
  reduceOp: typed<`${Core.ReduceOp}`>(),
  metrics: typed<Data<Core.Metrics>>(),
  saveOptions: typed<Data<Core.SaveOptions>>(),
  checkpoint: typed<Options<Core.Checkpoint, "read" | "readString">>(),
  backoffOptions: typed<Options<Core.Restart.BackoffOptions>>(),
  streamOptions: typed<Options<Core.ThreadDeviceStream.Options>>(),
  hostedOptions: typed<Options<Core.HostedRendezvous.Options, "secret">>(),
  etcdOptions: typed<Options<Core.EtcdRendezvous.Options, "credentials" | "tls">>(),
  target: typed<Options<CoreTesting.Faults.Target>>(),
  when: typed<Options<CoreTesting.Faults.When>>(),
  fault: typed<Options<CoreTesting.Faults.Fault>>(),
  simulation: typed<Data<CoreTesting.Simulation>>(),
  heard: <JobError>() => typed<Data<CoreTesting.TestWorker.Heard, JobError>>(),
  peerCall: typed<Data<Parameters<CoreTesting.TestWorker.Peers>[0]>>(),
  testWorkerOptions: typed<Options<CoreTesting.TestWorker.Options, "peers">>(),
  conformanceOptions: typed<Options<CoreTesting.Conformance.Options>>(),
  conformanceJob: typed<Options<CoreTesting.Conformance.JobOptions, "restart" | "observe">>()
}

/** The fields of each error, by its tag. */
export type ErrorFields = typeof shapes.errorFields
export type EncodedErrors = typeof shapes.encodedErrors
export type JobEvent<JobError> = ReturnType<typeof shapes.event<JobError>>
/** The shape of `regroup status --json`. */
export type JobStatus = typeof shapes.status
/** The options of `launch` that are plain data. */
export type Settings = typeof shapes.settings
export type ProcessSettings = typeof shapes.processSettings
/** A JavaScript or TypeScript module that calls `runWorker`, by path or URL; a Python script; or any command. */
export type WorkerProgram = typeof shapes.program
/** A line that a worker process wrote. */
export type OutputLine = typeof shapes.outputLine
export type Readiness = "auto" | "manual"
export type ReduceOp = typeof shapes.reduceOp
export type NumericArray =
  Float64Array | Float32Array | Int32Array | Uint32Array | Int16Array | Uint16Array | Int8Array | Uint8Array
export type Metrics = typeof shapes.metrics
export type SaveOptions = typeof shapes.saveOptions
export type CheckpointInfo = typeof shapes.checkpoint
export type BackoffOptions = typeof shapes.backoffOptions
export type StreamOptions = typeof shapes.streamOptions
export type HostedOptions = typeof shapes.hostedOptions
export type EtcdOptions = typeof shapes.etcdOptions
export type Target = typeof shapes.target
export type When = typeof shapes.when
export type Fault = typeof shapes.fault
export type Simulation = typeof shapes.simulation
export type ConformanceOptions = typeof shapes.conformanceOptions
export type ConformanceJob = typeof shapes.conformanceJob
export type Heard<JobError> = ReturnType<typeof shapes.heard<JobError>>
export type PeerCall = typeof shapes.peerCall
export type TestWorkerOptions = typeof shapes.testWorkerOptions
