/** Effect 3 has one registry of metrics, which an Effect 4 application cannot read. Its updates go there as well. */
import * as Fiber from "effect/Fiber"
import * as FiberRef from "effect/FiberRef"
import * as Metric from "effect/Metric"
import type * as MetricKey from "effect/MetricKey"
import type * as MetricKeyType from "effect/MetricKeyType"
import type * as MetricLabel from "effect/MetricLabel"
import * as Option from "effect/Option"

export type MetricMirror = (
  key: MetricKey.MetricKey<MetricKeyType.MetricKeyType<number, unknown>>,
  labels: ReadonlyArray<MetricLabel.MetricLabel>,
  value: number
) => void

export const currentMetricMirror = FiberRef.unsafeMake<MetricMirror | undefined>(undefined)

/** The key's metric, whose updates the current mirror gets too. */
export const mirrored = <Type extends MetricKeyType.MetricKeyType<number, unknown>>(key: MetricKey.MetricKey<Type>) => {
  const { keyType, unsafeModify, unsafeUpdate, unsafeValue } = Metric.fromMetricKey(key)
  const update: typeof unsafeUpdate = (value, labels) => {
    unsafeUpdate(value, labels)
    Option.getOrUndefined(Fiber.getCurrentFiber())?.getFiberRef(currentMetricMirror)?.(key, labels, Number(value))
  }
  return Metric.make(keyType, update, unsafeValue, unsafeModify)
}
