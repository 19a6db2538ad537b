import { it } from "vitest"
import { frameworksPython, lacks } from "../support/tools.js"
import { playHabits } from "../torch-store/habits.js"

it.skipIf(lacks("frameworks"))("scripts use the launcher's store or their own, with torch 2.10", () =>
  playHabits(frameworksPython, [3])
)
