import type { Main } from "../commands.js"
import { UsageError } from "../exit.js"

export const main: Main = () => new UsageError({ message: "no program was given" })
