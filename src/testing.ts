export * as Faults from "./programs/testing/Faults.js"
export { simulateNodes } from "./programs/testing/nodes/simulate.js"
export { type Simulation, simulate } from "./programs/testing/simulate.js"
export { simulateCheckpoints } from "./programs/testing/simulateCheckpoints.js"
