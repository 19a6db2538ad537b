import { fileURLToPath } from "node:url"
import { defineConfig } from "vitest/config"
import { BaseSequencer, type TestSpecification } from "vitest/node"

const source = (file: string) => fileURLToPath(new URL(`src/${file}`, import.meta.url))

/** Suites with a command of their own: `cluster` needs root, `frameworks` other Pythons, and `package` a registry. */
const apart = ["cluster", "frameworks", "package"]
const filesOf = (suite: string) => `test/${suite}/**/*.test.ts`

/** What takes minutes: the simulators, chaos, and the long scenarios on real PyTorch. `npm run test:long` runs it. */
const long = [
  ...["testing/simulator", "rendezvous/simulator", "checkpoints/simulation", "chaos/chaos", "guides/pytorch"],
  ...["hangs/torch", "hangs/nccl", "causes/torch", "checkpoints/torch", "warm/variables", "views/status"],
  ...["snapshots/simulator", "snapshots/torch", "hangs/probe", "library/conformance"]
].map((name) => `test/${name}.test.ts`)

/** The files whose PyTorch scripts take their device and backend from the environment. */
const onDevices = ["hangs/torch", "cli/restarts", "snapshots/torch", "views/status"].map(
  (name) => `test/${name}.test.ts`
)

/** Vitest begins with the largest files. These are small but slow, and would keep one core busy long after the other. */
class SlowFirst extends BaseSequencer {
  override async sort(files: Array<TestSpecification>) {
    const slow = ({ moduleId }: TestSpecification) =>
      Number(/(torch|simulator|docs|restarts|install|frameworks\/snapshots)\.test\.ts$/.test(moduleId))
    return (await super.sort(files)).toSorted((a, b) => slow(b) - slow(a))
  }
}

export default defineConfig({
  resolve: {
    alias: [
      { find: /^effect-regroup$/, replacement: source("index.ts") },
      { find: /^effect-regroup\/testing$/, replacement: source("testing.ts") },
      { find: /^effect-regroup\/v4$/, replacement: source("v4/index.ts") },
      { find: /^effect-regroup\/v4\/testing$/, replacement: source("v4/testing.ts") }
    ]
  },
  test: {
    projects: [
      {
        extends: true,
        test: { name: "main", include: ["test/**/*.test.ts"], exclude: [...long, ...apart.map(filesOf)] }
      },
      { extends: true, test: { name: "long", include: long } },
      ...apart.map((name) => ({ extends: true as const, test: { name, include: [filesOf(name)] } })),
      ...(process.env.REGROUP_TEST_DEVICE === "cuda"
        ? [{ extends: true as const, test: { name: "gpu", include: onDevices } }]
        : [])
    ],
    // Limits for a stuck test, not measures of speed: real PyTorch on a busy machine is slow to import.
    testTimeout: 180_000,
    hookTimeout: 180_000,
    maxWorkers: 2,
    sequence: { sequencer: SlowFirst }
  }
})
