/** One line of the doctor's report. A `problem` would stop a job with the given flags; a `note` might. */
export interface Finding {
  readonly topic: string
  readonly level: "ok" | "note" | "problem"
  readonly found: string
  readonly fix?: string
}

export const about = (topic: string) => ({
  ok: (found: string): Finding => ({ topic, level: "ok", found }),
  note: (found: string, fix: string): Finding => ({ topic, level: "note", found, fix }),
  problem: (found: string, fix: string): Finding => ({ topic, level: "problem", found, fix })
})
