/* What the text of a failure says about its cause. */

const casualtySigns = [
  // On one line: gloo also greets each new group in a rank's output, where any later error would follow its name.
  /gloo.*(Connection closed by peer|Connection reset by peer|Read error|Timed out waiting|Broken pipe|connectFullMesh)/i,
  // A timeout closes all of a rank's pairs, and so fails its other operations too.
  /Application timeout caused pair closure|failed to pass monitoredBarrier/,
  // Before torch 2.2, the store's errors had no classes of their own.
  /^(RuntimeError|TimeoutError): (Socket Timeout|Timed out (initializing process group|after \d+ seconds waiting for clients)|The client socket has timed out)/,
  /Watchdog caught collective operation timeout|NCCL communicator was aborted|ncclRemoteError/,
  // NCCL joins its ranks at their first collective. Older torch has the misspelling.
  /retr(ie|ei)ving ncclUniqueId from \[\d+\]/,
  /DistStoreError|DistNetworkError(?![\s\S]*(failed to listen|EADDRINUSE))/,
  /CollectiveAbortedError|RegroupError: the collective was aborted/
]

/** Whether the rank failed only because a peer was gone or late. A download's "Connection reset" does not count. */
export const isCasualtyText = (text: string): boolean => casualtySigns.some((sign) => sign.test(text))

const timeoutSigns =
  /Timed out|collective operation timeout|wait timeout|Socket Timeout|failed to pass monitoredBarrier/i

const limitSigns = /(?:Timed out waiting |Timeout\(ms\)=|timeout after )(\d+)|after (\d+) seconds/

/** Defined if a casualty gave up waiting, rather than lost its peer. Other lines may speak of other timeouts. */
export const timeoutIn = (text: string): { readonly millis: number | undefined } | undefined => {
  const words = text.split("\n").filter(isCasualtyText).join("\n")
  if (!timeoutSigns.test(words)) return undefined
  const [, millis, seconds] = limitSigns.exec(words) ?? []
  return { millis: millis !== undefined ? Number(millis) : seconds === undefined ? undefined : 1000 * Number(seconds) }
}

/** The causes that an error's `hint` can name. */
export const hints = {
  outOfMemory: { text: "out of memory", category: "out-of-memory" },
  killedForMemory: { text: "out of memory: the kernel's count of such kills rose", category: "out-of-memory" },
  unequalSizes: { text: "the ranks passed tensors of different sizes to one collective", category: "user-code" },
  hardware: { text: "a hardware fault", category: "hardware" }
} as const

type Hint = (typeof hints)[keyof typeof hints]

const signatures: ReadonlyArray<readonly [RegExp, Hint]> = [
  [
    /CUDA out of memory|CUBLAS_STATUS_ALLOC_FAILED|DefaultCPUAllocator: can't allocate memory|^MemoryError/m,
    hints.outOfMemory
  ],
  [/JavaScript heap out of memory/, hints.outOfMemory],
  [/op\.preamble\.length <= op\.nbytes/, hints.unequalSizes],
  [/uncorrectable (ECC|NVLink) error|(ECC|NVLINK)_?UNCORRECTABLE/i, hints.hardware],
  [/fallen off the bus|GPU is lost|peer GPU memory over nvlink or a hardware error/, hints.hardware]
]

/** The known cause that the text points to, if any. */
export const signatureIn = (text: string): Hint | undefined => signatures.find(([sign]) => sign.test(text))?.[1]

/** Errors in the program's own loading, which every rank is about to hit. */
export const isLoadFailure = (summary: string): boolean =>
  /^(ModuleNotFoundError|ImportError|SyntaxError|IndentationError|TabError)\b|ERR_MODULE_NOT_FOUND|Cannot find module/.test(
    summary
  )

/** Exceptions that steer a healthy program: the end of an epoch, an idle queue, a wish to exit. */
export const isControlFlow = (summary: string): boolean =>
  /^[\w.]*\b(StopIteration|StopAsyncIteration|Empty|Full|Exit)(:|$)/.test(summary)

export interface Exception {
  readonly summary: string
  readonly traceback: string
}

/** The last exception's own words, without the frames and the exceptions that led to it. */
export const finalWords = ({ summary, traceback }: Exception): string => {
  const start = traceback.lastIndexOf(summary)
  return (start < 0 ? summary : traceback.slice(start)).slice(0, 4000)
}

/** The exception's words, if they say that a peer was gone or late. */
export const peerLossIn = (exception: Exception | undefined): string | undefined => {
  const words = exception && finalWords(exception)
  return words !== undefined && isCasualtyText(words) ? words : undefined
}

/** The end of a rank's output. SIGKILL gives no time to print, so what came before it says nothing of its cause. */
export const lastWords = (exit: { readonly lastOutput: string; readonly signal: string | null }): string =>
  exit.signal === "SIGKILL" ? "" : exit.lastOutput.slice(-4000)

/** The words of each exception that led to the last, without their frames. */
export const earlierWords = ({ traceback }: Exception): ReadonlyArray<string> =>
  traceback
    .split(/^(?:During handling of the above exception|The above exception was the direct cause).*$/m)
    .slice(0, -1)
    .map((part) => part.replace(/^(?: .*|Traceback \(.*)\n/gm, "").slice(0, 4000))
