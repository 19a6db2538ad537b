import { safeText } from "../terminal.js"

/** Text that is HTML already. Nothing else gets into a page unescaped. */
export class Markup {
  constructor(readonly text: string) {}
}

type Part = Markup | string | number | false | null | undefined | ReadonlyArray<Part>

const render = (part: Part): string => {
  if (part instanceof Markup) return part.text
  if (part === false || part === null || part === undefined) return ""
  if (typeof part === "object") return part.map(render).join("")
  return safeText(String(part)).replace(/[&<>"']/g, (character) => `&#${character.charCodeAt(0)};`)
}

export const html = (strings: TemplateStringsArray, ...parts: ReadonlyArray<Part>): Markup =>
  new Markup(strings.map((text, index) => text + render(parts[index])).join(""))

/** JSON for a script element. Without `<`, nothing in it can end the element. */
export const jsonMarkup = (value: unknown): Markup => new Markup(JSON.stringify(value).replace(/</g, "\\u003c"))
