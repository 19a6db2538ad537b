import * as fc from "effect/FastCheck"
import { describe, expect, it } from "vitest"
import { placeIn } from "../../src/errors/frames.js"
import type { Facts, RankFacts } from "../../src/layers/watchdog/rules/hangs/blockages.js"
import { describeStall } from "../../src/layers/watchdog/rules/hangs/describe.js"
import { diagnose } from "../../src/layers/watchdog/rules/hangs/diagnose.js"
import type { Wait } from "../../src/services/protocol/probe.js"

const now = 60_000

/** A rank that has entered `count` collectives of the default group, and has not moved since the start. */
const at = (count: number, more: Partial<RankFacts> = {}): RankFacts => ({
  status: "live",
  since: 0,
  waits: [],
  groups: [{ group: "0", count }],
  entered: [],
  final: false,
  ...more
})

const call = (operation: string, number: number, more: Partial<Extract<Wait, { _tag: "Collective" }>> = {}): Wait => ({
  _tag: "Collective",
  group: "0",
  operation,
  number,
  source: "recorder",
  ...more
})
const inside = (operation: string, number: number, more = {}) => at(number, { waits: [call(operation, number, more)] })
const inPair = (a: number, b: number) => inside("barrier", 1, { group: `${a}${b}`, ranks: [a, b] })
const recv = (peer?: number) => at(1, { waits: [{ _tag: "Transfer", operation: "recv", peer }] })
const init = at(0, { groups: [], waits: [{ _tag: "Meeting", operation: "init_process_group" }] })

/** The first diagnosis, on one line. */
const first = (...facts: Facts) => {
  const [one] = diagnose(facts, now)
  if (one === undefined) return "nothing"
  const words = one._tag === "Stall" ? describeStall(one, { facts, now, seen: [], ranks: [] }) : ""
  return `${one._tag} [${one.ranks}] since ${one.since}: ${words}`
}

describe("diagnose", () => {
  const waiter = inside("all_reduce", 412)

  it("names the rank that has not come", () => {
    expect(first(waiter, waiter, at(411), waiter)).toBe(
      "Stall [2] since 0: rank 2 has not reached all_reduce #412, which ranks 0-1, 3 entered 60 s ago"
    )
  })

  it("finds nothing while nobody waits, however the counters differ", () => {
    expect(first(at(3), at(900), at(5, { status: "silent" }), at(1, { status: "finished" }))).toBe("nothing")
  })

  it("is not misled by a counter that includes sends", () => {
    const entered = (count: number) => at(500, { entered: [{ group: "0", count }] })
    expect(first(waiter, entered(411), entered(412))).toMatch(/^Stall \[1\]/)
  })

  it("blames none when all are inside, unless one of them has stopped answering", () => {
    expect(first(waiter, waiter)).toBe(
      "Stall [] since 0: ranks 0-1 have been inside all_reduce #412 for 60 s, and no rank is missing"
    )
    expect(first(waiter, { ...waiter, status: "silent" })).toMatch(/^Stall \[1\]/)
  })

  it("follows waits across subgroups and transfers", () => {
    expect(first(inPair(0, 1), recv(2), inPair(2, 3), at(0))).toBe(
      "Stall [3] since 0: rank 3 has not reached barrier #1 in the group of ranks 2-3, which rank 2 entered 60 s ago; " +
        "rank 0 waits for rank 1 in barrier #1 in the group of ranks 0-1; rank 1 waits for rank 2 in recv"
    )
  })

  it("blames a deadlock's cycle, and not the rank that waits behind it", () => {
    expect(first(recv(1), inPair(1, 2), recv(1))).toMatch(/^Stall \[1,2\] since 0: .*this is a deadlock/)
  })

  it("counts from the last progress of what is waited for", () => {
    expect(first(waiter, recv(2), at(411, { since: 59_000 }), waiter)).toMatch(/since 59000/)
  })

  it("does not let a busy rank hide a stuck one", () => {
    expect(first(waiter, at(411, { since: 59_900 }), at(411))).toMatch(/^Stall \[2\] since 0/)
  })

  it("lets any rank's progress excuse a receive from any source", () => {
    expect(first(recv(), at(1), at(1, { since: 59_000 }))).toMatch(/since 59000/)
  })

  it("knows that a rank with a group is through init_process_group", () => {
    expect(first(init, at(0), at(0, { groups: [] }))).toMatch(/^Stall \[2\]/)
  })

  it("takes a rank in backward() for waiting only if a member is behind it", () => {
    const guess = inside("collective", 9, { source: "guess" })
    expect(first(guess, guess)).toBe("nothing")
    expect(first(guess, at(8))).toMatch(/^Stall \[1\]/)
  })

  it("proves a mismatch of calls or sizes, and blames the minority", () => {
    expect(first(waiter, inside("broadcast", 412), waiter)).toMatch(/^Mismatch \[1\]/)
    expect(first(waiter, inside("broadcast", 412))).toMatch(/^Mismatch \[0,1\]/)
    const sized = (size: string) => inside("all_reduce", 1, { size })
    expect(first(sized("8 x Float"), sized("4 x Float"), sized("4 x Float"))).toMatch(/^Mismatch \[0\]/)
  })

  it("sees no mismatch in different rounds, or in numbers that may count sends", () => {
    expect(first(inside("broadcast", 413), waiter, at(411))).toMatch(/^Stall \[2\]/)
    const rough = (operation: string) => inside(operation, 7, { source: "stack" })
    expect(first(rough("broadcast"), rough("gather"), at(5))).toMatch(/^Stall \[2\]/)
  })

  it("only suspects a mismatch where level counters may hide a round's difference", () => {
    const split = (more: object) => ["gather", "broadcast", "gather"].map((operation) => inside(operation, 7, more))
    expect(first(...split({ source: "stack" }))).toMatch(/^Stall \[1\].* it seems that .*rank 1 called broadcast/)
    expect(first(...split({ source: "stack", exact: true }))).toMatch(/^Mismatch \[1\]/)
  })

  it("keeps apart subgroups that share a name", () => {
    const [left, right] = [
      inside("all_reduce", 1, { group: "1", ranks: [0, 1] }),
      inside("broadcast", 1, { group: "1", ranks: [2, 3] })
    ]
    expect(diagnose([left, at(0), right, at(0)], now)).toMatchObject([
      { _tag: "Stall", ranks: [1] },
      { _tag: "Stall", ranks: [3] }
    ])
  })

  it("proves a desertion from new_group, but only by a member", () => {
    const making = at(1, { waits: [{ _tag: "Meeting", operation: "new_group", ranks: [0, 1] }] })
    const finished = at(1, { status: "finished" })
    expect(first(making, finished, at(1))).toMatch(/^Desertion \[1\]/)
    expect(first(making, at(1), finished)).toMatch(/^Stall \[1\]/)
  })

  it("proves a desertion, but not by a rank that may have done its part of a gather", () => {
    const finished = (count: number, final = false) => at(count, { status: "finished", final })
    expect(first(waiter, finished(411))).toMatch(/^Desertion \[1\]/)
    expect(first(init, at(0, { status: "finished", groups: [] }))).toMatch(/^Desertion \[1\]/)
    expect(first(inside("gather", 9), finished(8), at(8))).toMatch(/^Stall/)
    expect(first(inside("unheard_of", 9), finished(8), at(8))).toMatch(/^Stall/)
    expect(first(inside("gather", 9), finished(8, true), at(8))).toMatch(/^Desertion \[1\]/)
  })
})

/**
 * A correct program: every rank follows one list of collectives, taking part in those of its groups. Each stops at its
 * own point, or is blocked before it. Its counters also hold some sends.
 */
const worlds = fc.integer({ min: 2, max: 7 }).chain((size) => {
  const ranks = [...Array(size).keys()]
  return fc.record({
    size: fc.constant(size),
    groups: fc.array(fc.subarray(ranks, { minLength: 2 }), { maxLength: 4 }).map((groups) => [ranks, ...groups]),
    program: fc.array(fc.record({ group: fc.nat(4), operation: fc.constantFrom("all_reduce", "barrier", "gather") }), {
      minLength: 5,
      maxLength: 30
    }),
    sends: fc.array(fc.nat(5), { minLength: size, maxLength: size }),
    slow: fc.nat(size - 1),
    stopsAt: fc.nat(20)
  })
})

const play = (world: typeof worlds extends fc.Arbitrary<infer W> ? W : never, slowSince: number): Facts => {
  const { groups, program, sends, size, slow, stopsAt } = world
  const counts = Array.from({ length: size }, () => groups.map(() => 0))
  const waits = new Map<number, Wait>()
  // It ends in a barrier of all, which the slow rank never reaches.
  for (const [step, { group, operation }] of [...program, { group: 0, operation: "barrier" }].entries()) {
    const index = group % groups.length
    const members = groups[index] ?? []
    const halted = step >= Math.min(stopsAt, program.length)
    const present = members.filter((rank) => !waits.has(rank) && !(rank === slow && halted))
    for (const rank of present) {
      const own = counts[rank] ?? []
      own[index] = (own[index] ?? 0) + 1
      const wait = call(operation, own[index], { group: `${index}`, ranks: members })
      if (present.length < members.length) waits.set(rank, wait)
    }
  }
  return counts.map((own, rank) => {
    const entered = own.flatMap((count, index) => (groups[index]?.includes(rank) ? [{ group: `${index}`, count }] : []))
    const inflated = entered.map(({ count, group }) => ({ group, count: count + (sends[rank] ?? 0) }))
    const wait = waits.get(rank)
    return at(0, { groups: inflated, entered, waits: wait ? [wait] : [], since: rank === slow ? slowSince : rank })
  })
}

describe("in any correct program with one slow rank", () => {
  const check = (property: Parameters<typeof fc.assert>[0]) => fc.assert(property, { seed: 4, numRuns: 1500 })

  it("blames that rank alone, and proves nothing", () => {
    check(
      fc.property(worlds, (world) => {
        const found = diagnose(play(world, 0), now)
        expect(found.length).toBeGreaterThan(0)
        for (const one of found) expect(one).toMatchObject({ _tag: "Stall", ranks: [world.slow], cycle: [] })
      })
    )
  })

  it("finds no wait older than that rank's last progress", () => {
    check(
      fc.property(worlds, (world) => {
        expect(new Set(diagnose(play(world, 59_000), now).map(({ since }) => since))).toEqual(new Set([59_000]))
      })
    )
  })
})

it("follows a pipeline of 2,000 ranks to its head", () => {
  const facts = Array.from({ length: 2000 }, (_, rank) => (rank === 1999 ? at(1, { since: 5 }) : recv(rank + 1)))
  expect(diagnose(facts, now)).toMatchObject([{ ranks: [1999], since: 5 }])
})

it("places a rank in the innermost line of the user's own code", () => {
  const frame = (file: string, name: string) => `  File "${file}", line 88, in ${name}`
  const library = [
    frame("/env/lib/python3.12/site-packages/torch/x.py", "get"),
    frame("/usr/lib/python3.12/queue.py", "get")
  ]
  expect(placeIn([frame("/job/train.py", "main"), frame("/job/loader.py", "next_batch"), ...library].join("\n"))).toBe(
    "loader.py:88, next_batch"
  )
  expect(placeIn(library.join("\n"))).toBe("queue.py:88, get")
})
