import * as Context from "effect4/Context"

/** How a node meets the others. `HostedRendezvous` and `EtcdRendezvous` make one. */
export class Rendezvous extends Context.Service<Rendezvous, { readonly kind: "hosted" | "etcd" }>()(
  "effect-regroup/Rendezvous"
) {}
