/** Every row of the table of settings, through every entry, in every spelling. */
import { readFileSync } from "node:fs"
import { join } from "node:path"
import { describe, expect, it } from "@effect/vitest"
import { ConfigProvider, Duration, Effect, Fiber, Layer, TestClock } from "effect"
import { flagName, variableName } from "../../src/errors/settings.js"
import * as Regroup from "../../src/index.js"
import { help } from "../../src/programs/cli/run/help.js"
import { chooseSettings } from "../../src/programs/launch/settings.js"
import { allSettings, checkpointRows, decodeOptions, type Setting, watchdogRows } from "../../src/services/Settings.js"
import { root } from "../support/job.js"
import { planOf, refusalOf } from "./support.js"

interface Spellings {
  /** Inputs, and the value that each means. A duration's value is in milliseconds. */
  readonly good: ReadonlyArray<readonly [unknown, unknown]>
  readonly bad: ReadonlyArray<unknown>
}

const meaning = (value: unknown, ...inputs: Array<unknown>) => inputs.map((input) => [input, value] as const)

const durations = [
  ...meaning(120_000, "120", "120.", "1.2e2", "120s", "120 s", "2m", "2min", "120000ms", "2 minutes"),
  ...meaning(120_000, 120_000, 120_000_000_000n, [120, 0], Duration.minutes(2)),
  ...meaning(5000, "5", "5s", "5 seconds", 5000),
  ...meaning(90_000, "1.5m", "1.5 minutes"),
  ...meaning(43_200_000, "12h", ".5d", "0.5 days"),
  ...meaning(Infinity, "off", "-1", -1, Infinity, Duration.infinity)
]
const badDurations = ["soon", "-5", "-5 seconds", "5 parsecs", -5, Number.NaN, {}]
const loopback = { host: "127.0.0.1", port: 9100 }

/** By how the form describes itself, so that a row of a new form fails until its spellings are listed here. */
const spellings: ReadonlyArray<readonly [RegExp, Spellings]> = [
  [/or auto$/, { good: [...durations, ["auto", "auto"]], bad: [...badDurations, "0", 0] }],
  [/^a share/, { good: [...meaning(0.03, "3%", "0.03", 0.03), ["100%", 1]], bad: ["0%", "1", "3", "101%", "some"] }],
  [
    /^a size/,
    {
      good: [...meaning(1.5e6, 1.5e6, "1500000", "1.5MB", "1500 kb"), ["1GiB", 2 ** 30], ["off", undefined]],
      bad: ["999", "1 parsec", "MB", -5]
    }
  ],
  [/^a duration above 0/, { good: durations, bad: [...badDurations, "0", 0] }],
  [/^a duration \(/, { good: [...durations, ...meaning(0, "0", 0, "0 seconds")], bad: badDurations }],
  [/^a whole number from/, { good: meaning(20, 20, "20", "+20", "2e1"), bad: [0, "0", 1.5, "1e9", "many"] }],
  [/no limit/, { good: [...meaning(3, 3, "3"), ...meaning(-1, -1, "-1", Infinity, "Infinity")], bad: [-2, "1.5"] }],
  [/of 1 or more, or/, { good: [...meaning(3, 3, "3"), ...meaning(undefined, "off", "-1", -1)], bad: [0, "1.5"] }],
  [
    /^a comma list of whole/,
    { good: [...meaning([3, 42], [3, 42], "3,42", "3, 42,"), [[], []]], bad: [[0], "256", "3;4"] }
  ],
  [
    /^1 or 0/,
    { good: [...meaning(true, true, "1", "yes", "ON"), ...meaning(false, false, "0", "no")], bad: ["maybe"] }
  ],
  [/^some text/, { good: meaning("a b", "a b"), bad: [7] }],
  [
    /^PORT/,
    {
      good: [...meaning(loopback, 9100, "9100"), ["[::]:1", { host: "::", port: 1 }], ["off", undefined]],
      bad: ["host", 65_536]
    }
  ]
]

const spellingsOf = ({ form, name }: Setting): Spellings => {
  const words = /^one of (.*)/.exec(form.expected)?.[1].split(", ")
  if (words) return { good: words.map((word) => [word, word]), bad: ["neither"] }
  const found = spellings.find(([pattern]) => pattern.test(form.expected))
  if (found === undefined) throw new Error(`No spellings are listed for ${name}`)
  return found[1]
}

const optionsWith = ({ option }: Setting, input: unknown) =>
  option.split(".").reduceRight((value, key) => ({ [key]: value }), input) as object

const pick = ({ option }: Setting, settings: object) => {
  const value = option.split(".").reduce((parent, key) => parent[key], settings)
  return Duration.isDuration(value) ? Duration.toMillis(value) : value
}

const inLaunch = (options: object, variables: Record<string, string> = {}) =>
  chooseSettings(options).pipe(
    Effect.withConfigProvider(ConfigProvider.fromMap(new Map(Object.entries(variables)))),
    Effect.runSync
  )

/** Each way to give a setting, by the name that a refusal must use. It gives the settings, or throws. */
const entriesOf = (setting: Setting, input: unknown): Record<string, () => object> => {
  const { flag, form, name, notInConfig, option } = setting
  const [variable, pet] = [variableName(name), variableName(name, "PET")]
  const isText = typeof input === "string"
  const inCommand = isText && flag !== "none"
  const command = (words: Array<string>, env = {}) => planOf([...words, "-m", "train"], env).settings
  return {
    [option]: () => inLaunch(optionsWith(setting, input)),
    ...(isText && !notInConfig && { [`${variable} in Config`]: () => inLaunch({}, { [variable]: input }) }),
    ...(inCommand && form.takes && { [flagName(name)]: () => command([flagName(name), input]) }),
    ...(inCommand && { [variable]: () => command([], { [variable]: input }) }),
    ...(inCommand && flag === "torchrun" && { [pet]: () => command([], { [pet]: input }) })
  }
}

/** `RuleWatchdog.layer` reads its options so. */
const inLayer = (options) => ({
  ...decodeOptions(watchdogRows, options),
  checkpoints: decodeOptions(checkpointRows, options.checkpoints)
})

describe.each(allSettings)("$name", (setting) => {
  const { bad, good } = spellingsOf(setting)

  it("means the same in every entry and spelling", () => {
    const layerTakesIt = setting.option.split(".")[0] in inLayer({})
    for (const [input, value] of good) {
      for (const [entry, read] of Object.entries(entriesOf(setting, input))) {
        expect(pick(setting, read()), `${entry}: ${input}`).toEqual(value)
      }
      if (layerTakesIt) {
        expect(pick(setting, inLayer(optionsWith(setting, input))), `the layer: ${input}`).toEqual(value)
      }
    }
  })

  it("is refused by the name under which it was given", () => {
    for (const input of bad) {
      for (const [entry, read] of Object.entries(entriesOf(setting, input))) {
        expect(read, `${entry}: ${input}`).toThrow(`${entry.split(" ")[0]} must be ${setting.form.expected}, not `)
      }
    }
  })

  it("is in the help and the manual", () => {
    const page = (name: string) => readFileSync(join(root, "docs", name), "utf8")
    expect(help().includes(` ${flagName(setting.name)} `)).toBe(setting.flag !== "none")
    expect(page("cli.md").includes(`\`${flagName(setting.name)}\``)).toBe(setting.flag !== "none")
    expect(page("library.md")).toContain(`\`${setting.option}\``)
  })
})

it("a switch's flag takes no value", () => {
  const switches = allSettings.filter(({ form }) => form.takes === undefined)
  const { settings } = planOf([...switches.map(({ name }) => flagName(name)), "-m", "train"])
  expect(new Set(switches.map((setting) => pick(setting, settings)))).toEqual(new Set([true]))
  expect(refusalOf("--checkpoint-hashes=1 -m train")).toContain("takes no value")
})

it("the command and launch have the same defaults, except that launch does not pause between restarts", () => {
  const { settings } = planOf("-m train")
  expect(Duration.toSeconds(settings.restartBackoff)).toBe(5)
  expect(inLaunch({})).toEqual({ ...settings, restartBackoff: Duration.infinity })
})

it("a flag or option comes first, then torchrun's variables in the command only, then Regroup's", () => {
  const variables = ["PET_SHUTDOWN_TIMEOUT", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "REGROUP_SHUTDOWN_TIMEOUT"]
  const setFrom = (first: number) => Object.fromEntries(variables.map((name, i) => [name, i < first ? "" : `${i + 1}`]))
  const seconds = ({ shutdownTimeout }) => Duration.toSeconds(shutdownTimeout)
  expect(seconds(planOf("--shutdown-timeout 9 -m train", setFrom(0)).settings)).toBe(9)
  expect([0, 1, 2, 3].map((first) => seconds(planOf("-m train", setFrom(first)).settings))).toEqual([1, 2, 3, 30])
  expect(seconds(inLaunch({ shutdownTimeout: "9s" }, setFrom(0)))).toBe(9)
  expect([0, 3].map((first) => seconds(inLaunch({}, setFrom(first))))).toEqual([3, 30])
})

it("an empty folder or command is refused, since it is most often a variable that was not set", () => {
  for (const name of ["runDir", "deviceCheck"]) {
    expect(() => inLaunch({ [name]: "" })).toThrow(`${name} must be some text, not ""`)
    expect(refusalOf([flagName(name), "", "-m", "train"])).toContain(`${flagName(name)} must be some text, not ""`)
  }
})

it("launch takes from Config no folder, port or command, and nothing that deletes checkpoints", () => {
  const variables = {
    REGROUP_RUN_DIR: "run",
    REGROUP_CHECKPOINT_DIR: "saved",
    REGROUP_METRICS_PORT: "9100",
    REGROUP_DEVICE_CHECK: "false",
    REGROUP_KEEP_CHECKPOINTS: "1",
    REGROUP_CHECKPOINT_ORDER: "min",
    REGROUP_ROLLBACK_AFTER: "1"
  }
  expect(inLaunch({}, variables)).toEqual(inLaunch({}))
})

it.effect("outputTimeout does not end fibers, whose output the supervisor cannot see", () =>
  Effect.gen(function* () {
    const worker = Effect.as(Effect.sleep("1 minute"), "done")
    const job = yield* Effect.fork(Regroup.launch(worker, { outputTimeout: "1s" }))
    yield* TestClock.adjust("2 minutes")
    expect(yield* Fiber.join(job)).toEqual(["done"])
  })
)

describe("RuleWatchdog.layer", () => {
  const { Collective, FiberWorkerGroup, FixedDevices, LocalRendezvous, MemoryJournal, RuleWatchdog } = Regroup
  const worker = Effect.flatMap(Collective, (group) => (group.rank === 0 ? group.barrier : Effect.never))

  it.effect.each([
    ["2m", 120_000],
    [0, 0]
  ] as const)("keeps a deadline of %j", ([collectiveTimeout, millis]) =>
    Effect.gen(function* () {
      const layers = Layer.mergeAll(
        FiberWorkerGroup.layer(worker),
        RuleWatchdog.layer({ collectiveTimeout, hangWarn: "off" }),
        LocalRendezvous.layer(),
        FixedDevices.layer(2)
      ).pipe(Layer.provideMerge(MemoryJournal.layer()))
      const job = yield* Effect.fork(Effect.flip(Effect.provide(Regroup.supervise(), layers)))
      yield* TestClock.adjust("3 minutes")
      expect(Duration.toMillis((yield* Fiber.join(job)).timeout)).toBe(millis)
    })
  )

  it("throws for what is no duration", () => {
    expect(() => RuleWatchdog.layer({ hangWarn: "soon" as never })).toThrow("hangWarn must be a duration")
  })
})
