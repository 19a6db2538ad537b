/** A span of one Effect, as the other sees it. What is done to the view is done to the span. */
import * as Context3 from "effect/Context"
import * as Option3 from "effect/Option"
import * as Tracer3 from "effect/Tracer"
import * as Context from "effect4/Context"
import * as Option from "effect4/Option"
import * as Tracer from "effect4/Tracer"
import { exitFromCore, exitToCore } from "./causes.js"

const natives = new WeakMap<Tracer3.AnySpan, () => Tracer.AnySpan>()
const cores = new WeakMap<Tracer.AnySpan, Tracer3.AnySpan>()

const identityOf = ({ sampled, spanId, traceId }: Tracer.AnySpan | Tracer3.AnySpan) => ({ sampled, spanId, traceId })

export const linksFromCore = (links: ReadonlyArray<Tracer3.SpanLink>): Array<Tracer.SpanLink> =>
  links.map(({ attributes, span }) => ({ attributes, span: spanFromCore(span) }))

export const linksToCore = (links: ReadonlyArray<Tracer.SpanLink>): Array<Tracer3.SpanLink> =>
  links.map(({ attributes, span }) => ({ _tag: "SpanLink", attributes, span: spanToCore(span) }))

/** The view follows `current`, which may give another span each time. */
export const viewForCore = (current: () => Tracer.Span): Tracer3.Span => {
  const view: Tracer3.Span = {
    _tag: "Span",
    context: Context3.empty(),
    get name() { return current().name },
    get spanId() { return current().spanId },
    get traceId() { return current().traceId },
    get sampled() { return current().sampled },
    get kind() { return current().kind },
    get attributes() { return current().attributes },
    get links() { return linksToCore(current().links) },
    get parent() {
      const { parent } = current()
      return parent._tag === "Some" ? Option3.some(spanToCore(parent.value)) : Option3.none()
    },
    get status() {
      const { status } = current()
      return status._tag === "Ended" ? { ...status, exit: exitToCore(status.exit) } : status
    },
    end: (time, exit) => current().end(time, exitFromCore(exit)),
    attribute: (key, value) => current().attribute(key, value),
    event: (name, time, attributes) => current().event(name, time, attributes),
    addLinks: (links) => current().addLinks(linksFromCore(links))
  }
  natives.set(view, current)
  return view
}

export const viewOfCore = (span: Tracer3.Span): Tracer.Span => {
  const view: Tracer.Span = {
    _tag: "Span",
    ...identityOf(span),
    name: span.name,
    kind: span.kind,
    attributes: span.attributes,
    annotations: Context.empty(),
    parent: span.parent._tag === "Some" ? Option.some(spanFromCore(span.parent.value)) : Option.none(),
    get links() { return linksFromCore(span.links) },
    get status() {
      const { status } = span
      return status._tag === "Ended" ? { ...status, exit: exitFromCore(status.exit) } : status
    },
    end: (time, exit) => span.end(time, exitToCore(exit)),
    attribute: (key, value) => span.attribute(key, value),
    event: (name, time, attributes) => span.event(name, time, attributes),
    addLinks: (links) => span.addLinks(linksToCore(links))
  }
  natives.set(span, () => view)
  cores.set(view, span)
  return view
}

export const spanToCore = (span: Tracer.AnySpan): Tracer3.AnySpan => {
  if (span._tag === "Span") return cores.get(span) ?? viewForCore(() => span)
  const external = Tracer3.externalSpan(identityOf(span))
  natives.set(external, () => span)
  return external
}

export const spanFromCore = (span: Tracer3.AnySpan): Tracer.AnySpan =>
  natives.get(span)?.() ?? (span._tag === "Span" ? viewOfCore(span) : Tracer.externalSpan(identityOf(span)))
