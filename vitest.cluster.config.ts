import { defineConfig } from "vitest/config"
import base from "./vitest.config.js"

/** Tests that need root: network namespaces, nftables and real schedulers. */
export default defineConfig({
  ...base,
  test: { ...base.test, include: ["test/cluster/**/*.test.ts"], exclude: [] }
})
