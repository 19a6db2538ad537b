export * as Conformance from "./testing/Conformance.js"
export * as Faults from "./testing/Faults.js"
export { type Simulation, simulate } from "./testing/simulate.js"
export * as TestWorker from "./testing/TestWorker.js"
