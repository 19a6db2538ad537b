export * as Conformance from "./programs/testing/Conformance.js"
export * as Faults from "./programs/testing/Faults.js"
export { type Simulation, simulate } from "./programs/testing/simulate.js"
export * as TestWorker from "./programs/testing/TestWorker.js"
