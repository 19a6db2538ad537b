import { runWorker } from "effect-regroup"
import { BadBatch, type WorkerName, workers } from "./workers.js"

runWorker(workers[process.argv[2] as WorkerName], { error: BadBatch })
