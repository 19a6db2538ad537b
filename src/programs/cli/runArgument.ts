import * as Args from "@effect/cli/Args"
import type * as Option from "effect/Option"

/** The run that a command shows. */
export const runArgument: Args.Args<Option.Option<string>> = Args.text({ name: "RUN_DIR" }).pipe(
  Args.withDescription("By default, the newest run."),
  Args.optional
)
