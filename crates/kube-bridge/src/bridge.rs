//! The connections and settings that outlast a term as leader.

use berth_bus::Bus;
use berth_kube::Api;
use berth_ledger::Ledger;
use berth_manifest::WorkloadKinds;
use berth_settings::KubernetesSettings;

pub struct Bridge {
    pub api: Api,
    pub ledger: Ledger,
    pub bus: Bus,
    pub instance: String,
    pub settings: KubernetesSettings,
    pub kinds: &'static WorkloadKinds,
}
