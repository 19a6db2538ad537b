/** A span of one Effect, as the other sees it. What is done to the view is done to the span. */
import * as Context3 from "effect/Context"
import * as Option3 from "effect/Option"
import * as Tracer3 from "effect/Tracer"
import * as Context from "effect4/Context"
import * as Option from "effect4/Option"
import * as Tracer from "effect4/Tracer"
import { exitFromCore, exitToCore } from "./causes.js"

const natives = new WeakMap<Tracer3.AnySpan, Tracer.AnySpan>()
const cores = new WeakMap<Tracer.Span, Tracer3.Span>()

const identityOf = ({ sampled, spanId, traceId }: Tracer.AnySpan | Tracer3.AnySpan) => ({ sampled, spanId, traceId })

export const linksFromCore = (links: ReadonlyArray<Tracer3.SpanLink>): Array<Tracer.SpanLink> =>
  links.map(({ attributes, span }) => ({ attributes, span: spanFromCore(span) }))

export const linksToCore = (links: ReadonlyArray<Tracer.SpanLink>): Array<Tracer3.SpanLink> =>
  links.map(({ attributes, span }) => ({ _tag: "SpanLink", attributes, span: spanToCore(span) }))

export const viewForCore = (span: Tracer.Span): Tracer3.Span => {
  const known = cores.get(span)
  if (known !== undefined) return known
  const view: Tracer3.Span = {
    _tag: "Span",
    context: Context3.empty(),
    name: span.name,
    kind: span.kind,
    // Effect 4 makes these only when they are read.
    get spanId() {
      return span.spanId
    },
    get traceId() {
      return span.traceId
    },
    get attributes() {
      return span.attributes
    },
    sampled: span.sampled,
    get links() {
      return linksToCore(span.links)
    },
    get parent() {
      return span.parent._tag === "Some" ? Option3.some(spanToCore(span.parent.value)) : Option3.none()
    },
    get status() {
      const { status } = span
      return status._tag === "Ended" ? { ...status, exit: exitToCore(status.exit) } : status
    },
    end: (time, exit) => span.end(time, exitFromCore(exit)),
    attribute: (key, value) => span.attribute(key, value),
    event: (name, time, attributes) => span.event(name, time, attributes),
    addLinks: (links) => span.addLinks(linksFromCore(links))
  }
  natives.set(view, span)
  cores.set(span, view)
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
    get links() {
      return linksFromCore(span.links)
    },
    get status() {
      const { status } = span
      return status._tag === "Ended" ? { ...status, exit: exitFromCore(status.exit) } : status
    },
    end: (time, exit) => span.end(time, exitToCore(exit)),
    attribute: (key, value) => span.attribute(key, value),
    event: (name, time, attributes) => span.event(name, time, attributes),
    addLinks: (links) => span.addLinks(linksToCore(links))
  }
  natives.set(span, view)
  cores.set(view, span)
  return view
}

export const spanToCore = (span: Tracer.AnySpan): Tracer3.AnySpan => {
  if (span._tag === "Span") return viewForCore(span)
  const external = Tracer3.externalSpan(identityOf(span))
  natives.set(external, span)
  return external
}

export const spanFromCore = (span: Tracer3.AnySpan): Tracer.AnySpan =>
  natives.get(span) ?? (span._tag === "Span" ? viewOfCore(span) : Tracer.externalSpan(identityOf(span)))
