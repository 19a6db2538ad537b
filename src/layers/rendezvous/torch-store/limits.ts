const MiB = 1024 * 1024

/** The first three are those of torch's own server. docs/torchrun.md lists them all. */
export const limits = {
  keyBytes: 8192,
  valueBytes: 8 * MiB,
  keysPerRequest: 131_072,
  /** The server of torch 2.1 had no limit, so its clients may send more. */
  oldValueBytes: 64 * MiB,
  /** What is stored, together with the keys that clients wait for. */
  storeBytes: 1024 * MiB,
  /** What all clients together have sent of requests that are not whole yet. */
  unfinishedBytes: 1024 * MiB,
  /** NCCL opens a connection for each group that a rank is in. */
  connections: (worldSize: number): number => 4096 + 256 * worldSize,
  /** Those that have made no request. A client of torch 2.1 is one until its first use. */
  silentConnections: (worldSize: number): number => 256 + 16 * worldSize
} as const

/** What a key, a value or an item of a queue counts for beyond its bytes, so that small ones are bounded too. */
export const overheadBytes = 256

/** Why a connection must be closed. The protocol has no other way to report an error. */
export class Refusal {
  constructor(readonly reason: string) {}
}
