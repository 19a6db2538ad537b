import type { Writable } from "node:stream"

/*
 * Many ranks share one console. Text here is latin1, one character to a byte, so that any encoding passes unchanged.
 */

/** An unfinished line is shown after this long, as it may be a prompt or a progress bar. */
const promptMillis = 50
/** Other ranks wait this long for an unfinished line before it is broken. */
const patienceMillis = 2000
/** The most that waits for one rank's line to end. */
const maxLineBytes = 1024 * 1024
/** The most that waits for a slow reader. Beyond it, the ranks wait. */
const maxBacklogBytes = 4 * 1024 * 1024
/** A reader that has not caught up after this long loses output instead of holding up the job. */
const stallMillis = 5000
/** What Node spends on a queued write, beside its bytes. */
const writeOverhead = 256

/** A stream that is allowed to be slow or closed. */
export class Sink {
  private backlog = 0
  private state: "open" | "full" | "stalled" | "closed" = "open"
  private stall: NodeJS.Timeout | undefined
  private waiting: Array<() => void> = []
  private skipped = false

  /** `send` calls back when the text has been taken, or is lost. */
  constructor(private readonly send: (text: string, done: () => void) => void) {}

  static of(stream: Writable): Sink {
    const sink = new Sink((text, done) => stream.write(text, "latin1", done))
    stream.on("error", () => sink.become("closed"))
    return sink
  }

  get full(): boolean {
    return this.state === "full"
  }

  /** Calls back, once, when a full sink takes text again. */
  whenReady(resume: () => void): void {
    this.waiting.push(resume)
  }

  /** False if the text was skipped because the reader has stalled. */
  write(text: string): boolean {
    if (this.state === "closed") return true
    if (this.state === "stalled") {
      this.skipped = true
      return false
    }
    const cost = text.length + writeOverhead
    this.backlog += cost
    this.send(text, () => {
      this.backlog -= cost
      if (this.backlog === 0 && this.state !== "open" && this.state !== "closed") this.become("open")
    })
    if (this.backlog > maxBacklogBytes && this.state === "open") {
      this.state = "full"
      this.stall = setTimeout(() => this.become("stalled"), stallMillis).unref()
    }
    return true
  }

  private become(state: "open" | "stalled" | "closed"): void {
    clearTimeout(this.stall)
    this.state = state
    if (state === "open" && this.skipped) {
      this.skipped = false
      this.write("\n[regroup: output was skipped here, as this stream was not being read]\n")
    }
    for (const resume of this.waiting.splice(0)) resume()
  }
}

/** The line under the cursor. Two sinks share one when they lead to the same terminal or file. */
export class Cursor {
  /** The feed whose unfinished line is showing. */
  open: { readonly feed: Feed; readonly since: number; readonly redraws: boolean } | undefined
  readonly waiting = new Set<Feed>()

  /** Ends the unfinished line, if there is one. */
  breakLine(): void {
    this.open?.feed.sink.write("\n")
    this.open = undefined
  }
}

/** One stream of one rank, on its way to the console in whole lines. */
export class Feed {
  private held = ""
  private timer: NodeJS.Timeout | undefined
  private readonly prefix: string

  constructor(
    readonly sink: Sink,
    private readonly cursor: Cursor,
    prefix: string,
    private readonly onSkip: () => void
  ) {
    this.prefix = Buffer.from(prefix).toString("latin1")
  }

  write(text: string): void {
    this.held += text
    this.show(this.held.length > maxLineBytes ? "now" : "lines")
  }

  /** Shows all that is held. */
  flush(): void {
    this.show("now")
  }

  private show(what: "lines" | "all" | "now"): void {
    const { cursor } = this
    const end = what === "lines" ? this.held.lastIndexOf("\n") + 1 : this.held.length
    if (end > 0) {
      const other = cursor.open?.feed === this ? undefined : cursor.open
      const wait = other === undefined || other.redraws ? 0 : other.since + patienceMillis - performance.now()
      clearTimeout(this.timer)
      this.timer = undefined
      if (wait > 0 && what !== "now") {
        cursor.waiting.add(this)
        this.showLater(wait)
        return
      }
      // One progress bar may draw over another, as it would without us.
      if (other !== undefined && !(other.redraws && this.held.startsWith("\r"))) cursor.breakLine()
      this.emit(this.held.slice(0, end))
      this.held = this.held.slice(end)
      cursor.waiting.delete(this)
      for (const feed of cursor.open === undefined ? [...cursor.waiting] : []) {
        if (cursor.waiting.delete(feed)) feed.release()
      }
    }
    if (this.held !== "") this.showLater(promptMillis)
  }

  private release(): void {
    clearTimeout(this.timer)
    this.timer = undefined
    this.show("lines")
  }

  private showLater(millis: number): void {
    // The rest of a line may be in a pipe already, if the supervisor was held up: pipes are read before an immediate.
    const timer = setTimeout(() => setImmediate(() => this.timer === timer && this.show("all")), millis)
    if (this.timer === undefined) this.timer = timer
    else clearTimeout(timer)
  }

  private emit(text: string): void {
    const continued = this.cursor.open?.feed === this ? this.cursor.open : undefined
    const { prefix } = this
    const prefixed = () =>
      (continued || text.startsWith("\r") ? "" : prefix) +
      text.replace(/\n(?=[^\r])|\r(?=[^\n])/g, (end) => end + prefix)
    if (!this.sink.write(prefix === "" ? text : prefixed())) this.onSkip()
    const lastLine = text.lastIndexOf("\n") + 1
    const sameLine = lastLine === 0 ? continued : undefined
    const redraws = sameLine?.redraws || text.includes("\r", lastLine)
    this.cursor.open =
      lastLine === text.length ? undefined : { feed: this, since: sameLine?.since ?? performance.now(), redraws }
  }
}
