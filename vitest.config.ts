import { fileURLToPath } from "node:url"
import { defineConfig } from "vitest/config"

const source = (file: string) => fileURLToPath(new URL(`src/${file}`, import.meta.url))

export default defineConfig({
  resolve: {
    alias: [
      { find: /^effect-regroup$/, replacement: source("index.ts") },
      { find: /^effect-regroup\/testing$/, replacement: source("testing.ts") }
    ]
  },
  test: {
    include: ["test/**/*.test.ts"],
    exclude: ["test/cluster/**"],
    // Limits for a stuck test, not measures of speed: real PyTorch on a busy machine is slow to import.
    testTimeout: 180_000,
    hookTimeout: 180_000,
    maxWorkers: 2
  }
})
