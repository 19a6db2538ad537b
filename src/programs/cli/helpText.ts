import type * as HelpDoc from "@effect/cli/HelpDoc"
import type * as Span from "@effect/cli/HelpDoc/Span"
import * as Usage from "@effect/cli/Usage"
import { helpRow } from "../views/terminal.js"

const spanText = (span: Span.Span): string => {
  if (span._tag === "Sequence") return spanText(span.left) + spanText(span.right)
  return typeof span.value === "string" ? span.value : spanText(span.value)
}

/** What @effect/cli says of every option of a type. */
const filler = /^(A user-defined piece of text|A true or false value|An integer|This setting is optional)\.$/

const linesOf = (doc: HelpDoc.HelpDoc): ReadonlyArray<string> => {
  switch (doc._tag) {
    case "Empty":
      return []
    case "Header":
      return ["", `${spanText(doc.value).replace(/(?<=.).*/, (rest) => rest.toLowerCase())}:`]
    case "Paragraph":
      return [spanText(doc.value)].filter((line) => !filler.test(line))
    case "DescriptionList":
      return doc.definitions.map(([term, meaning]) =>
        helpRow(spanText(term).replace(/^\((.*)\)$/, "$1"), linesOf(meaning).join(" "))
      )
    case "Enumeration":
      // Subcommands, each with its whole usage, padded to the longest. Its own help has that.
      return doc.elements.flatMap(linesOf).map((line) => helpRow(line.replace(/ .*/, ""), line.replace(/.* {2}/, "")))
    case "Sequence":
      return [...linesOf(doc.left), ...linesOf(doc.right)]
  }
}

/** A command's help with one line an option, and none of the colours that @effect/cli writes even to a pipe. */
export const helpText = (parent: string, usage: Usage.Usage, doc: HelpDoc.HelpDoc): string =>
  [`Usage: ${parent} ${linesOf(Usage.getHelp(usage)).join(" ")}`, ...linesOf(doc)]
    .filter((line) => line !== "Description:")
    .join("\n")
