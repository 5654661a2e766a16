//! The ways in which a node can fail a pod's inter-pod rules.

use std::sync::LazyLock;

use berth_model::inter_pod::{InterPodRules, PodAttributes, Spread};

static NO_RULES: LazyLock<InterPodRules> = LazyLock::new(InterPodRules::default);

/// The pod's inter-pod rules, which are empty for most pods.
pub fn rules_of(pod: &PodAttributes) -> &InterPodRules {
    pod.inter_pod.as_deref().unwrap_or(&NO_RULES)
}

/// Why a node fails the filter. The numbers are positions in the pod's [`InterPodRules`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FilterFailure {
    Port,
    Disk,
    ExclusiveClaim,
    AttachLimit,
    NoVolume(usize),
    MissingTopologyLabel(usize),
    Skew(usize),
    Affinity(usize),
    AntiAffinity,
    ExistingAntiAffinity,
}

impl FilterFailure {
    /// Whether the failure covers the node's whole domain, and may pass as other pods are placed.
    pub fn is_temporary(self) -> bool {
        matches!(self, Self::Skew(_) | Self::Affinity(_) | Self::MissingTopologyLabel(_))
    }

    /// The text that follows a number of nodes in a message.
    pub fn describe(self, pod: &PodAttributes) -> String {
        let rules = rules_of(pod);
        match self {
            Self::Port => {
                let ports = rules
                    .ports
                    .iter()
                    .take(4)
                    .map(|port| format!("{}/{}", port.number, port.protocol));
                format!("where its host port is taken ({})", ports.collect::<Vec<_>>().join(", "))
            }
            Self::Disk => "where another pod has its disk".to_owned(),
            Self::ExclusiveClaim => "while another pod uses its ReadWriteOncePod claim".to_owned(),
            Self::AttachLimit => "at the limit of attached volumes".to_owned(),
            Self::NoVolume(position) => {
                format!("with no volume for claim {}", rules.storage.unbound[position].claim)
            }
            Self::MissingTopologyLabel(position) => {
                format!(
                    "without the label {} (topologySpreadConstraints)",
                    rules.spreads[position].topology
                )
            }
            Self::Skew(position) => {
                let Spread { topology, max_skew, .. } = &rules.spreads[position];
                format!(
                    "where it would pass maxSkew {max_skew} over {topology} (topologySpreadConstraints)"
                )
            }
            Self::Affinity(position) => {
                format!(
                    "with no pod that it needs in their {} (podAffinity)",
                    rules.affinity[position].topology
                )
            }
            Self::AntiAffinity => "beside a pod that it avoids (podAntiAffinity)".to_owned(),
            Self::ExistingAntiAffinity => {
                "beside a pod that avoids it (that pod's podAntiAffinity)".to_owned()
            }
        }
    }
}
