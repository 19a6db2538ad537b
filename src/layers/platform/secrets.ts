const secretVariables = ["REGROUP_TOKEN", "REGROUP_ETCD_PASSWORD"]
/** Regroup reads no password from these, but a job that was set up for another launcher may have one there. */
const settingLists = ["PET_RDZV_CONF", "REGROUP_RDZV_CONF"]

const isSecret = (setting: string) => /^[^=]*(password|token|secret)[^=]*=/i.test(setting)

/** This process's environment for a program that it starts: without the job's secrets, which logs and trackers would copy. */
export const inheritedEnvironment = (): NodeJS.ProcessEnv => {
  const env = { ...process.env }
  for (const name of secretVariables) delete env[name]
  for (const name of settingLists) {
    const settings = env[name]?.split(",")
    if (settings?.some(isSecret)) env[name] = settings.filter((setting) => !isSecret(setting)).join(",")
  }
  return env
}
