/* Finds the real error in a Python traceback whose last exception only carries it from elsewhere. */
import { framesIn, isUsers, placeIn } from "./frames.js"
import { type Exception, finalWords, isCasualtyText } from "./signatures.js"

export interface Innermost extends Exception {
  /** Where it was raised, unless that is simply where the traceback ends. */
  readonly place: string | undefined
  /** It is another rank's error, which a distributed checkpoint raised on this one too. */
  readonly relayed: boolean
}

/** One exception's own part of a traceback. `words` runs up to the next part. */
interface Part {
  readonly frames: string
  readonly words: string
  readonly summary: string
}

const header = /Traceback \(most recent call last\):(?: \(RANK \d+\))?\n(?=\s*(?:> )?(?:File "|\[))/

const partsOf = (traceback: string): ReadonlyArray<Part> =>
  traceback
    .split(header)
    .slice(1)
    .flatMap((text) => {
      const lines = text.replace(/^> /gm, "  ").split("\n")
      // A launcher indents the traceback of its child.
      const margin = (lines.find((line) => line.trim() !== "")?.search(/\S/) ?? 0) - 2
      const end = lines.findIndex((line) => line.trim() !== "" && line.search(/\S/) <= margin)
      const summary = lines[end]?.trim().slice(0, 1000) ?? ""
      if (!/^[\w.<>]+(:|$)/.test(summary)) return []
      return [{ frames: lines.slice(0, end).join("\n"), words: lines.slice(end).join("\n"), summary }]
    })

const isCause = ({ words }: Part) => words.trimEnd().endsWith("direct cause of the following exception:")
const isChained = (part: Part) => isCause(part) || part.words.trimEnd().endsWith("another exception occurred:")

const killedChild = /DataLoader worker \(pid.* (is killed by signal|exited unexpectedly)|BrokenProcessPool/

/** A pool raises its worker's exception again, and a package may raise its own for one from the user's code. */
const onlyCarries = (outer: Part, cause: Part) => {
  if (outer.summary === cause.summary || [outer, cause].every(({ summary }) => killedChild.test(summary))) return true
  if (outer.summary.startsWith("regroup.")) return false
  const raisedAt = framesIn(outer.frames).at(-1)
  return raisedAt !== undefined && !isUsers(raisedAt) && framesIn(cause.frames).some(isUsers)
}

/** The exceptions in the group with which the traceback ends, through any groups inside it. */
const membersOf = (traceback: string): ReadonlyArray<string> => {
  if (!/\+-{20,}\s*$/.test(traceback.slice(-200))) return []
  return traceback
    .slice(Math.max(0, traceback.lastIndexOf("  + Exception Group Traceback")))
    .split(/^ *(?:\+-)?\+-{10,} \d+ -{10,}\n/m)
    .slice(1)
    .map((member) => member.replace(/^ *(?:\| ?|\+-.*\n?)/gm, ""))
    .filter((member) => !/\(\d+ sub-exceptions?\)\s*$/.test(member.slice(-200)))
}

/** The traceback of each rank that failed in a distributed checkpoint. */
const sharesOf = (traceback: string): ReadonlyArray<{ readonly rank: number; readonly text: string }> => {
  const start = traceback.lastIndexOf("CheckpointException ranks:")
  const texts = start < 0 ? [] : traceback.slice(start).split(/^(?=Traceback .*\(RANK \d+\)$)/m)
  return texts.slice(1).map((text) => ({ rank: Number(/\(RANK (\d+)/.exec(text)?.[1]), text }))
}

const at = (frames: string, origin: string | undefined) => {
  const place = placeIn(frames)
  return [place && `at ${place}`, origin].filter(Boolean).join(", ") || undefined
}

/** The `origin` of an exception that did not end its rank by itself. */
export const caught = "caught by the script"

/** `origin` says where the exception came from, as in `in thread Prefetcher`, if the rank did not raise it itself. */
export const innermost = (exception: Exception, rank: number, origin?: string): Innermost => {
  // A subclass of KeyError shows a loader's message as a string literal.
  const traceback = exception.traceback.replace(/Caught \w+ in .*\\nOriginal Traceback .*/, (line) =>
    line.replaceAll("\\n", "\n").replaceAll("\\'", "'")
  )
  const members = membersOf(traceback).map((text) =>
    innermost(
      { summary: text.trim().split("\n", 1).join(""), traceback: text },
      rank,
      origin ?? "in an exception group"
    )
  )
  const member = members.find((one) => !one.relayed && !isCasualtyText(finalWords(one))) ?? members[0]
  if (member !== undefined) return member

  const shares = sharesOf(traceback)
  // The probe adds these words where the checkpoint is a subgroup's.
  const inGroup = Number(/this process is RANK (\d+)\.\)\s*$/.exec(traceback.slice(-100))?.[1] ?? rank)
  const share = shares.find((one) => one.rank === inGroup) ?? shares[0]
  if (share !== undefined) {
    const relayed = share.rank !== inGroup
    const whose = !relayed ? `rank ${rank}` : inGroup === rank ? `rank ${share.rank}` : "another rank"
    const origin = `in ${whose}'s part of a checkpoint`
    const inside = innermost({ ...exception, traceback: share.text }, rank, origin)
    return { ...inside, place: framesIn(share.text).some(isUsers) ? inside.place : at(traceback, origin), relayed }
  }

  const parts = partsOf(traceback)
  const index = parts.findLastIndex((part, index) => {
    const before = parts[index - 1]
    return before === undefined || !isCause(before) || !onlyCarries(part, before)
  })
  const [before, real] = [parts[index - 1], parts[index]]
  const carried = index < parts.length - 1 || (before !== undefined && !isChained(before))
  if (real === undefined || (!carried && origin === undefined)) {
    const frames = framesIn(real?.frames ?? "")
    const ends = frames.length === 0 || frames.findLast(isUsers) === frames.at(-1) || !frames.some(isUsers)
    const place = origin !== undefined ? at(traceback, origin) : ends ? undefined : at(real?.frames ?? "", undefined)
    return { ...exception, place: killedChild.test(exception.summary) ? undefined : place, relayed: false }
  }
  const worker = [...traceback.matchAll(/Caught \w+ (in [\w ]+)\.\nOriginal /g)].at(-1)?.[1]
  const own = parts.slice(0, index + 1).findLast(({ frames }) => framesIn(frames).some(isUsers)) ?? real
  return {
    summary: real.summary,
    traceback: traceback.slice(0, traceback.lastIndexOf(real.words) + real.words.length),
    // The rank hears of a child's death wherever it happens to be.
    place: killedChild.test(real.summary) ? undefined : at(own.frames, worker ?? origin),
    relayed: false
  }
}

/** Whether the exception only says that a child process failed. */
export const isAboutChild = ({ summary }: Exception): boolean =>
  killedChild.test(summary) || /^[\w.]*(ChildFailedError|CalledProcessError|ProcessExitedException)\b/.test(summary)
