// The layout that docs/architecture.md describes. Type imports and dynamic imports count like any other.
import { readFileSync } from "node:fs"

const { dependencies, peerDependencies } = JSON.parse(readFileSync(new URL("package.json", import.meta.url), "utf8"))
// The build renames `effect4` to `effect`.
const installed = [...Object.keys({ ...dependencies, ...peerDependencies }), "effect4"]

/** Each of these may import only those before it. */
const tiers = ["errors", "services", "layers", "programs"]

/** Every folder of src/layers, and the others that it may import beside `platform`. */
const layers = {
  platform: [],
  "checkpoint-store": [],
  devices: [],
  journal: [],
  rendezvous: [],
  "snapshot-store": ["checkpoint-store"],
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
      "every-layer-is-listed",
      {},
      { path: "^src/layers/", pathNot: `^src/layers/(${Object.keys(layers).join("|")})/` }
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
    forbid("only-the-command-imports-the-command", { pathNot: "^src/programs/cli/" }, { path: "^src/programs/cli/" }),
    forbid("the-core-knows-nothing-of-effect-4", { pathNot: "^src/v4/" }, { path: "^src/v4/|node_modules/effect4/" }),
    // The command and the page are bundled with what they import. The rest finds only what a user has installed.
    forbid(
      "the-library-imports-no-dev-dependency",
      { pathNot: "^src/(programs/cli|page)/" },
      { path: "node_modules/", pathNot: `node_modules/(${installed.join("|")})/` }
    )
  ],
  options: {
    parser: "swc",
    doNotFollow: { path: "node_modules" },
    enhancedResolveOptions: { exportsFields: ["exports"], conditionNames: ["import", "node", "default"] }
  }
}
