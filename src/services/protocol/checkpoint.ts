export const fromWorker = [] as const
export const toWorker = [] as const
