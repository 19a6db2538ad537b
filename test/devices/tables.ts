/* Rank tables of every form, with addresses from the ranges that are set aside for documentation. */

const address = (server: number, device: number) => `2001:db8:${server.toString(16)}::${device + 1}`

const layout = (sizes: ReadonlyArray<number>) => {
  let rank = 0
  return sizes.map((size, s) => ({
    server_id: `server-${s}`,
    devices: Array.from({ length: size }, (_, d) => ({
      device_id: `${d}`,
      device_ip: address(s, d),
      rank_id: `${rank++}`
    }))
  }))
}

export const serverList = (...sizes: ReadonlyArray<number>) => ({
  version: "1.0",
  status: "completed",
  server_count: `${sizes.length}`,
  server_list: layout(sizes).map(({ devices, server_id }) => ({ server_id, device: devices }))
})

/** Two servers to a super pod. */
export const superPods = (...sizes: ReadonlyArray<number>) => {
  const table = serverList(...sizes)
  const servers = table.server_list.map((server) => ({
    ...server,
    device: server.device.map((device) => ({ ...device, super_device_id: `${1000 + Number(device.rank_id)}` }))
  }))
  const pods = Array.from({ length: Math.ceil(sizes.length / 2) }, (_, pod) => ({
    super_pod_id: `${pod}`,
    server_list: servers.slice(2 * pod, 2 * pod + 2).map(({ server_id }) => ({ server_id }))
  }))
  return { ...table, version: "1.2", server_list: servers, super_pod_list: pods }
}

export const lab = (...sizes: ReadonlyArray<number>) => {
  const instances = layout(sizes).flatMap(({ devices, server_id }) =>
    devices.map(({ rank_id, ...device }) => ({ server_id, rank_id, devices: [device] }))
  )
  const count = `${instances.length}`
  return {
    deploy_mode: "lab",
    status: "completed",
    group_count: "1",
    group_list: [
      {
        group_name: "",
        device_num: count,
        server_num: `${sizes.length}`,
        instance_count: count,
        instance_list: instances
      }
    ]
  }
}

/** Each pod lists its devices backwards, which must not matter. */
export const cloud = (...sizes: ReadonlyArray<number>) => ({
  status: "completed",
  group_count: "1",
  group_list: [
    {
      group_name: "workers",
      device_count: `${sizes.reduce((a, b) => a + b, 0)}`,
      instance_count: `${sizes.length}`,
      instance_list: layout(sizes).map(({ devices, server_id }, pod) => ({
        pod_name: `pod-${pod}`,
        server_id,
        devices: devices.map(({ device_id, device_ip }) => ({ device_id, device_ip })).reverse()
      }))
    }
  ]
})
