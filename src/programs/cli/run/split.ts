/**
 * Reads a command line as torchrun's argparse does. @effect/cli cannot: it knows no prefixes, and takes flags from
 * among the program's own arguments.
 */
import * as Either from "effect/Either"
import { flagName } from "../../../errors/settings.js"
import { didYouMean } from "../../../errors/suggest.js"
import { UsageError } from "../exit.js"
import { type Described, regroupFlags, shortFlags, torchrunFlags } from "./flags.js"

export interface CommandLine {
  /** The text of each flag that was given, by key. The last of a repeated flag wins. */
  readonly given: ReadonlyMap<string, string>
  /** The program and its arguments. */
  readonly rest: ReadonlyArray<string>
}

type Flag = Pick<Described, "takes"> & { readonly key: string }

const named = (flags: Record<string, Pick<Described, "takes">>) =>
  Object.entries(flags).map(([key, { takes }]): [string, Flag] => [flagName(key), { key, takes }])

const prefixable = named({ ...torchrunFlags, help: { takes: undefined } })
const known = new Map([...prefixable, ...named({ ...regroupFlags, version: { takes: undefined } })])

const refuse = (message: string) => Either.left(new UsageError({ message }))

const resolveLong = (typed: string): Either.Either<Flag, UsageError> => {
  const dashed = typed.replaceAll("_", "-")
  const exact = known.get(typed)
  if (exact) return Either.right(exact)
  const matches = prefixable.filter(([name]) => name.startsWith(dashed))
  const [only] = matches
  if (only && matches.length === 1) return Either.right(only[1])
  return only
    ? refuse(`${typed} could be ${matches.map(([name]) => name).join(" or ")}.`)
    : refuse(`there is no flag ${typed}.${didYouMean(typed, known.keys()) || " See regroup --help."}`)
}

const resolveShort = (typed: string, word: string): Either.Either<Flag, UsageError> => {
  const flag = known.get(flagName(typed === "-h" ? "help" : (shortFlags.get(typed) ?? "")))
  // `-max-restarts` is a long flag that lost a dash, and not `-m` with more to it.
  return flag && !/^-[a-z]{3}/i.test(word)
    ? Either.right(flag)
    : refuse(`there is no flag ${word}.${didYouMean(word.replace(/=.*/s, ""), known.keys()) || " See regroup --help."}`)
}

/** As in argparse, a negative number and text with a space are values, whatever they begin with. */
const looksLikeFlag = (word: string) => /^-./.test(word) && !/^-[\d.][\d.,-]*$/.test(word) && !/^[^=]*\s/.test(word)

export const split = (args: ReadonlyArray<string>): Either.Either<CommandLine, UsageError> =>
  Either.gen(function* () {
    const given = new Map<string, string>()
    const rest = [...args]
    for (let word = rest[0]; word !== undefined && word !== "--" && looksLikeFlag(word); word = rest[0]) {
      rest.shift()
      const isLong = word.startsWith("--")
      const name = isLong ? word.replace(/=.*/s, "") : word.slice(0, 2)
      const { key, takes } = yield* isLong ? resolveLong(name) : resolveShort(name, word)
      const attached = word === name ? undefined : word.slice(name.length).replace(/^=/, "")
      if (takes === undefined) {
        if (attached !== undefined && isLong) return yield* refuse(`${flagName(key)} takes no value.`)
        if (attached) rest.unshift(`-${attached}`)
        given.set(key, "1")
      } else {
        const value = attached ?? rest.shift()
        if (value === undefined || (attached === undefined && looksLikeFlag(value))) {
          return yield* refuse(`${flagName(key)} needs a value: ${flagName(key)} ${takes}.`)
        }
        given.set(key, value)
      }
    }
    // One `--` goes, directly before or directly after the program.
    const separator = rest.slice(0, 2).indexOf("--")
    return { given, rest: separator < 0 ? rest : rest.toSpliced(separator, 1) }
  })
