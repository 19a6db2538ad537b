// The wheel's platform tag, from what its Node needs of the system.

/** What every glibc system with a C++ runtime has. */
const systemLibrary = /^(linux-vdso|ld-linux[\w-]*|lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+))\.so/

/** The oldest glibc that Node supports, and the newest symbols that auditwheel allows beside it. */
const oldestGlibc = 28
const newest = { GLIBCXX: "3.4.24", CXXABI: "1.3.11", GCC: "7.0.0" }

const machines = { x64: "x86_64", arm64: "aarch64" }

/**
 * `listing` is the output of `ldd -v` for the binary. It throws if no manylinux tag would be true.
 * @type {(listing: string, arch: string) => string}
 */
export const platformTag = (listing, arch) => {
  const refuse = (reason) => {
    throw new Error(`This Node cannot go into a wheel: ${reason}. Build it with a Node from nodejs.org.`)
  }
  const [libraries, versions] = listing.split("Version information:")
  if (versions === undefined || !Object.hasOwn(machines, arch)) refuse("it is not for glibc on x64 or arm64")
  const foreign = (libraries.match(/^\t\S+/gm) ?? [])
    .map((line) => line.trim().split("/").at(-1))
    .filter((name) => !systemLibrary.test(name))
  if (foreign.length > 0) refuse(`it links to ${foreign.join(", ")}, which a system may lack`)

  // The binary's own needs come first, and then those of each library.
  const [, own] = versions.split(/^\t\S.*:$/m)
  let glibc = oldestGlibc
  for (const [, family, version] of own.matchAll(/\(([A-Z]+)_([\d.]+)\)/g)) {
    if (family === "GLIBC") glibc = Math.max(glibc, Number(version.split(".")[1]))
    else if (version.localeCompare(newest[family] ?? "0", "en", { numeric: true }) > 0) {
      refuse(`it needs ${family}_${version}`)
    }
  }
  return `manylinux_2_${glibc}_${machines[arch]}`
}
