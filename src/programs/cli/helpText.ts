import type * as HelpDoc from "@effect/cli/HelpDoc"
import type * as Span from "@effect/cli/HelpDoc/Span"
import * as Usage from "@effect/cli/Usage"
import { capitalize } from "effect/String"
import { helpRow } from "../views/terminal.js"

/** The pieces of text that a span is made of, without their styles. */
const piecesOf = (span: Span.Span): ReadonlyArray<string> => {
  if (span._tag === "Sequence") return [...piecesOf(span.left), ...piecesOf(span.right)]
  return typeof span.value === "string" ? [span.value] : piecesOf(span.value)
}

/** @effect/cli puts a flag that has an alias in parentheses. It describes the type first, and then gives our text. */
const optionRow = ([term, meaning]: readonly [Span.Span, HelpDoc.HelpDoc]) => {
  const names = piecesOf(term).filter((piece) => piece !== "(" && piece !== ")")
  const [_type, description = ""] = linesOf(meaning)
  return helpRow(names.join(""), description)
}

/** Between a subcommand's name and its description stands its whole usage, which is left to its own help. */
const commandRow = (doc: HelpDoc.HelpDoc) => {
  const pieces = doc._tag === "Paragraph" ? piecesOf(doc.value) : []
  return helpRow(pieces.at(0) ?? "", pieces.at(-1) ?? "")
}

const linesOf = (doc: HelpDoc.HelpDoc): ReadonlyArray<string> => {
  switch (doc._tag) {
    case "Empty":
      return []
    case "Header": {
      const title = piecesOf(doc.value).join("").toLowerCase()
      return title === "description" ? [""] : ["", `${capitalize(title)}:`]
    }
    case "Paragraph":
      return [piecesOf(doc.value).join("")]
    case "DescriptionList":
      return doc.definitions.map(optionRow)
    case "Enumeration":
      return doc.elements.map(commandRow)
    case "Sequence":
      return [...linesOf(doc.left), ...linesOf(doc.right)]
  }
}

/** A command's help with one line an option, and none of the colours that @effect/cli writes even to a pipe. */
export const helpText = (parent: string, usage: Usage.Usage, doc: HelpDoc.HelpDoc): string =>
  [`Usage: ${parent} ${linesOf(Usage.getHelp(usage)).join(" ")}`, ...linesOf(doc)].join("\n")
