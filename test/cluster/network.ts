import type { SpawnOptions } from "node:child_process"
import { onTestFinished } from "vitest"
import { bin, type Running, start, workspace } from "../support/job.js"
import { type Namespace, type NamespaceOptions, namespaces } from "../support/namespaces.js"

export interface Host extends Namespace {
  readonly start: (command: string, args: ReadonlyArray<string>, options?: SpawnOptions) => Running
  readonly regroup: (args: ReadonlyArray<string>, options?: SpawnOptions) => Running
}

/** Hosts in network namespaces. By default they last until the test ends. */
export const network = <const Names extends ReadonlyArray<string>>(
  names: Names,
  { folder = workspace(), onEnd = onTestFinished, ...options }: Partial<NamespaceOptions> = {}
) =>
  namespaces(names, { ...options, folder, onEnd }).map(
    (host): Host => ({
      ...host,
      start: (command, args, options) => start(...host.inside(command, ...args), options),
      regroup: (args, options) => start(...host.inside(process.execPath, bin, ...args), options)
    })
  ) as { [K in keyof Names]: Host }
