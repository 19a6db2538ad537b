import type * as Cause from "effect4/Cause"
import * as Schema from "effect4/Schema"
import { coreClass, coreClassOf, errorToCore } from "./bridge/coreErrors.js"
import { structOf, translateFields } from "./bridge/translateSchema.js"
import type { EncodedErrors, ErrorFields } from "./shapes.js"

type Tag = keyof EncodedErrors

type Field<A, I> = undefined extends A ? Schema.optional<Schema.Codec<A, I>> : Schema.Codec<A, I>

type Fields<A, I> = { readonly [K in keyof A]-?: Field<A[K], I[K & keyof I]> }

type FieldsOf<T extends Tag> = Fields<Omit<ErrorFields[T], "_tag">, EncodedErrors[T]>

export type ErrorClass<Self, T extends Tag> = Schema.Class<
  Self,
  Schema.TaggedStruct<T, FieldsOf<T>>,
  Cause.YieldableError
>

/** A `Schema.TaggedError` with the fields and the message of the core's error of this tag. */
export const errorClass =
  <Self>() =>
  <T extends Tag>(tag: T): ErrorClass<Self, T> => {
    const core = coreClassOf(tag)
    const { _tag, ...fields } = translateFields(structOf(core.ast))
    class Base extends Schema.TaggedError<Base>()(tag, fields) {
      get [coreClass]() {
        return core
      }
      override get message(): string {
        return errorToCore(this).message
      }
    }
    // The fields' types and their Schemas come from the same definition, the one by the compiler and the other here.
    return Base as unknown as ErrorClass<Self, T>
  }
