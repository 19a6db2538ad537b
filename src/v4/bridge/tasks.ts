/**
 * One queue for the tasks of a job's fibers, of both Effects, which runs as a task of the application's scheduler.
 * `TestClock` waits for that scheduler's tasks, but only once it has woken a sleeper. Before that it waits two turns, so
 * a job has to come to rest within one.
 */
import type * as Scheduler3 from "effect/Scheduler"
import * as Clock from "effect4/Clock"
import * as Context from "effect4/Context"
import * as Scheduler from "effect4/Scheduler"

/** A turn ends after this long on the application's clock, so that timers and signals are heard. */
const turnMillis = 5
/** `TestClock` stands still during a turn, and ranks that never rest must not keep it from being adjusted. */
const turnTasks = 50_000
const coreOpsBeforeYield = 2048

export interface Tasks {
  /** With `isDue`, the core leaves it to this queue to let the event loop turn. */
  readonly core: Scheduler3.Scheduler & { readonly isDue: () => boolean }
  readonly native: Scheduler.Scheduler
  /** Runs the waiting tasks now, as far as the turn allows. */
  readonly hurry: () => void
}

const makeTasks = (parent: Scheduler.Scheduler, clock: Clock.Clock): Tasks => {
  const dispatcher = parent.makeDispatcher()
  let waiting: Array<() => void> = []
  /** The next task is the last. */
  let due: Array<() => void> = []
  let scheduled = false
  let running = false
  /** What is left of this turn's allowance, which hurrying spends too. */
  let left = { since: 0, tasks: 0 }

  const renew = () => {
    left = { since: clock.currentTimeMillisUnsafe(), tasks: turnTasks }
  }
  const isSpent = () => left.tasks <= 0 || Math.abs(clock.currentTimeMillisUnsafe() - left.since) >= turnMillis
  const run = () => {
    if (running) return
    running = true
    try {
      while (!isSpent()) {
        if (due.length === 0) [due, waiting] = [waiting.reverse(), due]
        const task = due.pop()
        if (task === undefined) return
        left.tasks--
        task()
      }
    } finally {
      running = false
    }
  }
  const turn = () => {
    renew()
    try {
      run()
    } finally {
      scheduled = due.length + waiting.length > 0
      if (scheduled) dispatcher.scheduleTask(turn, 0)
    }
  }
  const scheduleTask = (task: () => void) => {
    waiting.push(task)
    if (scheduled) return
    scheduled = true
    renew()
    dispatcher.scheduleTask(turn, 0)
  }
  const isDue = () => {
    // A fiber that a timer has woken runs outside any turn, so its time is counted from here.
    if (!scheduled) scheduleTask(() => {})
    return isSpent()
  }
  const own = { scheduleTask, flush: run }
  return {
    hurry: run,
    core: { isDue, scheduleTask, shouldYield: (fiber) => fiber.currentOpCount > coreOpsBeforeYield && 0 },
    native: {
      executionMode: parent.executionMode,
      shouldYield: (fiber) => parent.shouldYield(fiber),
      makeDispatcher: () => own
    }
  }
}

const byScheduler = new WeakMap<Scheduler.Scheduler, WeakMap<Clock.Clock, Tasks>>()
const owners = new WeakMap<Scheduler.Scheduler, Tasks>()

export const tasksOf = (context: Context.Context<never>): Tasks => {
  const [scheduler, clock] = [Context.get(context, Scheduler.Scheduler), Context.get(context, Clock.Clock)]
  const found = owners.get(scheduler) ?? byScheduler.get(scheduler)?.get(clock)
  if (found !== undefined) return found
  const tasks = makeTasks(scheduler, clock)
  owners.set(tasks.native, tasks)
  byScheduler.set(scheduler, (byScheduler.get(scheduler) ?? new WeakMap()).set(clock, tasks))
  return tasks
}
