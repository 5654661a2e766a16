//! A submitted object, checked and converted to Berth's types.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::advance::AdvanceReservation;
use crate::error::{FieldError, Refusal};
use crate::inputs::Data;
use crate::job::JobSpec;
use crate::node::NodeDraft;
use crate::pod::PodDraft;
use crate::priority_class::PriorityClass;
use crate::queue::{BindingSpec, QueueSpec};
use crate::rule::Rule;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Kind {
    Node,
    Pod,
    Job,
    Queue,
    QueueBinding,
    PriorityClass,
    PodAssignmentRule,
    ClusterPodAssignmentRule,
    Secret,
    ConfigMap,
    Reservation,
}

impl Kind {
    pub const ALL: [Self; 11] = [
        Self::Node,
        Self::Pod,
        Self::Job,
        Self::Queue,
        Self::QueueBinding,
        Self::PriorityClass,
        Self::PodAssignmentRule,
        Self::ClusterPodAssignmentRule,
        Self::Secret,
        Self::ConfigMap,
        Self::Reservation,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Node => "Node",
            Self::Pod => "Pod",
            Self::Job => "Job",
            Self::Queue => "Queue",
            Self::QueueBinding => "QueueBinding",
            Self::PriorityClass => "PriorityClass",
            Self::PodAssignmentRule => "PodAssignmentRule",
            Self::ClusterPodAssignmentRule => "ClusterPodAssignmentRule",
            Self::Secret => "Secret",
            Self::ConfigMap => "ConfigMap",
            Self::Reservation => "Reservation",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.name() == name)
    }

    pub fn is_namespaced(self) -> bool {
        matches!(
            self,
            Self::Pod
                | Self::Job
                | Self::QueueBinding
                | Self::PodAssignmentRule
                | Self::Secret
                | Self::ConfigMap
        )
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ObjectKey {
    pub kind: Kind,
    /// Empty for a cluster-scoped kind.
    #[serde(default)]
    pub namespace: String,
    pub name: String,
}

impl std::fmt::Display for ObjectKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let slash = if self.namespace.is_empty() { "" } else { "/" };
        write!(f, "{} {}{slash}{}", self.kind.name(), self.namespace, self.name)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Spec {
    Node(NodeDraft),
    Pod(PodDraft),
    Job(Box<JobSpec>),
    Queue(QueueSpec),
    Binding(BindingSpec),
    PriorityClass(PriorityClass),
    Rule(Rule),
    Reservation(AdvanceReservation),
    /// Of a Secret or a ConfigMap.
    Data(Data),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Object {
    /// The object's position in the request.
    pub index: usize,
    pub key: ObjectKey,
    /// As submitted, with sorted keys and without the fields that a server owns.
    pub manifest: Box<RawValue>,
    pub spec: Spec,
}

impl Object {
    /// The pod, or a Job's pod template, with its manifest.
    pub fn pod(&self) -> Option<(&PodDraft, &RawValue)> {
        match &self.spec {
            Spec::Pod(pod) => Some((pod, &self.manifest)),
            Spec::Job(job) => Some((&job.pod, &job.pod_manifest)),
            _ => None,
        }
    }

    pub fn pod_mut(&mut self) -> Option<&mut PodDraft> {
        match &mut self.spec {
            Spec::Pod(pod) => Some(pod),
            Spec::Job(job) => Some(&mut job.pod),
            _ => None,
        }
    }

    /// Attributes `error` to this object's pod, which for a Job is the template.
    pub fn pod_error(&self, error: FieldError) -> Refusal {
        let error = if self.key.kind == Kind::Job { error.under("spec.template") } else { error };
        error.in_object(self.index, &self.key)
    }
}
