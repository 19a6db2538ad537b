// The layout that docs/architecture.md describes. Type imports and dynamic imports count like any other.

/** Each of these may import only those before it. */
const tiers = ["errors", "services", "layers", "programs"]

/** The folders of src/layers, and the others that each may import beside `platform`. */
const layers = {
  "worker-group": ["worker"],
  worker: ["checkpoint-store"],
  watchdog: ["checkpoint-store"]
}

/** @type {(name: string, from: object, to: object) => object} */
const forbid = (name, from, to) => ({ name, severity: "error", from, to })

export default {
  forbidden: [
    forbid("no-circle-of-files", {}, { circular: true }),
    { ...forbid("no-circle-of-folders", { path: "^src/layers/" }, { circular: true }), scope: "folder" },
    forbid("no-unresolved-import", {}, { couldNotResolve: true }),
    ...tiers.map((tier, index) =>
      forbid(
        "imports-run-one-way",
        { path: `^src/${tier}/` },
        { path: "^src/", pathNot: `^src/(${tiers.slice(0, index + 1).join("|")})/` }
      )
    ),
    forbid(
      "layers-keep-apart",
      { path: "^src/layers/([^/]+)/", pathNot: `^src/layers/(${Object.keys(layers).join("|")})/` },
      { path: "^src/layers/", pathNot: "^src/layers/($1|platform)/" }
    ),
    ...Object.entries(layers).map(([folder, others]) =>
      forbid(
        "layers-keep-apart",
        { path: `^src/layers/${folder}/` },
        { path: "^src/layers/", pathNot: `^src/layers/(${[folder, "platform", ...others].join("|")})/` }
      )
    ),
    forbid(
      "the-core-imports-no-layer",
      { path: "^src/programs/(supervise|decide|Restart)\\.ts$" },
      { path: "^src/layers/" }
    ),
    forbid(
      "only-the-command-imports-the-command",
      { pathNot: "^src/programs/cli/" },
      { path: "^src/programs/cli/|/@effect/(cli|platform)" }
    )
  ],
  options: {
    parser: "swc",
    doNotFollow: { path: "node_modules" },
    enhancedResolveOptions: { exportsFields: ["exports"], conditionNames: ["import", "node", "default"] }
  }
}
