import { execSync } from "node:child_process"
import { readFileSync, statSync } from "node:fs"
import { join } from "node:path"
import { pathToFileURL } from "node:url"
import { type Browser, chromium } from "playwright-core"
import { afterAll, beforeAll, describe, expect, it, onTestFinished } from "vitest"
import { Series } from "../../src/programs/views/report/series.js"
import type { JobEvent } from "../../src/services/Journal.js"
import { ended, failed, raised, started, stopped, succeeded } from "../journal/support.js"
import { regroup } from "../support/job.js"
import { lacks } from "../support/tools.js"
import { storedRun } from "./support.js"

const hostile = `</script></pre><!--<img src=x onerror="document.title='ran'"><script>document.title='ran'</script>`

const steps = (attempt: number, from: number, count: number): Array<JobEvent> =>
  Array.from({ length: count }, (_, n) => ({
    _tag: "Reported",
    attempt,
    rank: 0,
    step: from + n,
    metrics: { loss: 1 / (from + n), [hostile]: n === 3 ? Number.NaN : n }
  }))

describe.skipIf(lacks("chromium"))("regroup report", () => {
  let browser: Browser
  beforeAll(async () => {
    const onPath = () =>
      execSync("command -v chromium || command -v chromium-browser || command -v google-chrome").toString().trim()
    browser = await chromium.launch({ executablePath: process.env.REGROUP_TEST_CHROMIUM ?? onPath() })
  })
  afterAll(() => browser.close())

  const open = async (events: Array<JobEvent>) => {
    const cwd = storedRun([{ _tag: "JobStarted", runId: hostile }, ...events])
    expect((await regroup(["report", ".", "-o", "out/page.html"], { cwd }).finished).code).toBe(0)
    const file = join(cwd, "out/page.html")
    const page = await browser.newPage({ offline: true, viewport: { width: 1200, height: 900 } })
    onTestFinished(() => page.close())
    const trouble: Array<string> = []
    page.on("pageerror", (error) => trouble.push(error.message))
    page.on("console", (message) => message.type() === "error" && trouble.push(message.text()))
    page.on("request", (request) => request.isNavigationRequest() || trouble.push(request.url()))
    await page.goto(pathToFileURL(file).href)
    return { file, page, trouble }
  }

  it("draws a run offline, and keeps workers' text as text", async () => {
    const { file, page, trouble } = await open([
      started(0),
      ...steps(0, 1, 23),
      { _tag: "CheckpointCommitted", attempt: 0, step: 20, path: "p", metrics: {}, bytes: 1, millis: 1 },
      ...steps(0, 24, 23),
      {
        _tag: "Notice",
        level: "warning",
        topic: "hang",
        message: hostile,
        attempt: 0,
        stacks: [{ ranks: [1], stack: hostile }]
      },
      failed(0, raised(1, hostile)),
      ended(0),
      started(1),
      ...steps(1, 21, 45),
      succeeded(1),
      ended(1),
      { _tag: "JobEnded", status: "succeeded" }
    ])
    expect(await page.locator("h1 .tag").textContent()).toBe("succeeded")
    expect(await page.locator(".legend").innerText()).toContain("redoing lost steps 2.5 s")
    expect(await page.locator("#attempt-0 pre").innerText()).toBe(`Traceback:\n${hostile}`)
    expect(await page.locator("#warning-0 pre").textContent()).toBe(hostile)
    expect(await page.locator("figcaption b").allTextContents()).toEqual(["loss", hostile, "step"])
    expect(await page.locator("figcaption .tag").textContent()).toBe("3 not finite")

    /** How many pixels of the nth canvas have a colour. */
    const pixels = (n: number, rgb: Array<number>) =>
      page.evaluate(`(() => {
        const canvas = document.querySelectorAll("canvas")[${n}], rgb = ${JSON.stringify(rgb)}
        const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height)
        return data.filter((_, i) => i % 4 === 0 && data[i + 3] > 200 && rgb.every((c, k) => Math.abs(data[i + k] - c) < 6)).length
      })()`) as Promise<number>
    const [fault, blue] = [
      [0xcf, 0x2b, 0x2b],
      [0x2f, 0x5f, 0xc4]
    ]
    expect(await pixels(0, fault)).toBeGreaterThan(50)
    expect(await pixels(0, blue)).toBeGreaterThan(20)
    expect(await pixels(1, blue)).toBeGreaterThan(50)

    // The fault lies half-way through the run, in the lane of rank 1.
    const lanes = page.locator("#lanes .u-over")
    const box = (await lanes.boundingBox()) ?? expect.fail("the timeline has no size")
    await page.mouse.move(box.x + box.width / 2, box.y + 3.5 * 24)
    expect(await page.locator("#tip").innerText()).toContain(`Attempt 0: rank 1 on a failed with ${hostile}`)

    await page.mouse.move(box.x + box.width * 0.7, box.y + 10)
    await page.mouse.down()
    await page.mouse.move(box.x + box.width * 0.9, box.y + 10, { steps: 3 })
    await page.mouse.up()
    await expect.poll(() => pixels(0, fault), { timeout: 60_000 }).toBe(0)
    await lanes.dblclick({ position: { x: 20, y: 10 } })
    await expect.poll(() => pixels(0, fault), { timeout: 60_000 }).toBeGreaterThan(50)

    expect(trouble).toEqual([])
    expect(await page.locator("img").count()).toBe(0)
    expect(readFileSync(file, "utf8")).toMatch(/uPlot[\s\S]*Permission is hereby granted/)
  })

  it("leads with a divergence, and draws it against time and steps", async () => {
    const summary = `the ${hostile} of rank 0 has been NaN since step 31`
    const nan = steps(1, 31, 10).map((event) => ({ ...event, metrics: { loss: Number.NaN } }))
    const { page, trouble } = await open([
      started(0, 4),
      ...steps(0, 1, 20),
      failed(0),
      ended(0),
      started(1),
      { _tag: "Memory", attempt: 1, megabytes: [100, 300] },
      ...steps(1, 11, 20),
      { _tag: "LossDiverged", attempt: 1, rank: 0, summary },
      ...nan,
      succeeded(1),
      ended(1),
      { _tag: "JobEnded", status: "succeeded" }
    ])
    expect(await page.locator("h1 .tag.bad").textContent()).toBe("diverged")
    expect(await page.locator("#troubles .tag").allTextContents()).toEqual(["diverged", "user-code"])
    expect(await page.locator("#troubles a").first().textContent()).toBe(summary)
    expect(await page.locator("#attempt-1 .tag.failed").textContent()).toBe("diverged")
    expect(await page.locator(".figures").innerText()).toMatch(/Rank-hours lost\s+0\.0037\s+of 0\.0066.*down from 4/s)
    const readouts = ["not finite at step 40", "19 at step 30", "200 at step 40"]
    expect(await page.locator("output:visible").allTextContents()).toEqual([...readouts, "40"])

    await page.getByLabel("steps").check()
    expect(await page.locator("output:visible").allTextContents()).toEqual(readouts)
    expect(await page.locator("figure canvas:visible").count()).toBe(3)
    await page.getByLabel("time", { exact: true }).check()
    expect(await page.locator("figure canvas:visible").count()).toBe(4)
    expect(trouble).toEqual([])
  })

  it("leads from a hang to its stack, and is readable on a phone", async () => {
    const message = "rank 1 has not reached barrier #9, which rank 0 entered 4 h ago"
    const { page } = await open([
      started(0),
      { _tag: "Notice", level: "warning", topic: "hang", message, attempt: 0, stacks: [{ ranks: [1], stack: "load" }] },
      stopped(0, message),
      ended(0),
      { _tag: "JobEnded", status: "interrupted" }
    ])
    await page.setViewportSize({ width: 360, height: 800 })
    expect(await page.locator("h1 .tag.bad").textContent()).toBe("hung")
    await page.locator("#troubles a").click()
    expect(await page.locator("pre:visible").allTextContents()).toEqual(["load"])
    expect((await page.locator("#attempt-0 .what").boundingBox())?.width).toBeGreaterThan(250)
  })

  it("stays small for 500 failures of 1,000 ranks, fits a phone, and opens for a run with no attempt", async () => {
    const attempts = Array.from({ length: 500 }, (_, n) => [
      started(n, 1000),
      ...steps(n, 1, 5),
      failed(n, raised(n % 40, "x".repeat(200), "y\n".repeat(1000))),
      ended(n)
    ])
    const big = await open(attempts.flat())
    expect(statSync(big.file).size).toBeLessThan(2_000_000)
    expect(await big.page.locator("#attempts details").count()).toBe(500)
    await big.page.setViewportSize({ width: 400, height: 800 })
    await expect.poll(() => big.page.evaluate("document.documentElement.scrollWidth"), { timeout: 60_000 }).toBe(400)
    const empty = await open([])
    expect(await empty.page.locator("main").innerText()).toMatch(/dead[\s\S]*No attempt has started/)
    expect([...big.trouble, ...empty.trouble]).toEqual([])
  })
})

it("does not write a report over the run's own record", async () => {
  const cwd = storedRun([{ _tag: "JobStarted", runId: "r" }])
  expect(await regroup(["report", ".", "-o", "events/a.jsonl"], { cwd }).finished).toMatchObject({ code: 2 })
  expect(readFileSync(join(cwd, "events/a.jsonl"), "utf8")).toContain("JobStarted")
})

it("keeps a one-step spike when it thins a long series", () => {
  const series = new Series()
  for (let step = 0; step < 100_000; step++) series.add(0, step, step, step === 54_321 ? 99 : 1)
  const { at, high } = series.chart("loss", 0)
  expect(at.length).toBeLessThanOrEqual(1200)
  expect(high.filter((value) => value !== 1)).toEqual([99])
})
