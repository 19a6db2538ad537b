/** The worker process of processes.test.ts. */
import { runWorker } from "effect-regroup"
import { serve } from "./requests.js"

runWorker(serve({ timeout: 1000 }))
