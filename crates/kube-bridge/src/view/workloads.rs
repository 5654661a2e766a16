//! The workloads that can be suspended, and their part in admission.

use std::collections::BTreeMap;
use std::time::Instant;

use berth_kube::Call;
use berth_manifest::{Metadata, WorkloadKind, binding_object, text};
use berth_model::error::FieldError;
use berth_model::object::Object;
use berth_model::pod::Outcome;
use berth_model::{HashMap, HashSet, names};
use k8s_openapi::api::core::v1::ObjectReference;
use serde_json::{Value, json};
use uuid::Uuid;

use super::{View, object_reference};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    /// Suspended until Berth has booked its room.
    Queued,
    Running,
    /// Suspended by its user, or none of Berth's business.
    #[default]
    Held,
}

/// What a workload's object says.
#[derive(Default)]
pub struct Description {
    pub state: State,
    pub is_suspended: bool,
    /// It runs or has run, and lacks the annotation that says so.
    pub needs_annotation: bool,
    /// It did not wait for Berth, and some of its pods come only once others run.
    pub needs_booking: bool,
    /// How many pods must have room before the first is bound. 0 if only the ledger can tell.
    pub starts_together: usize,
    /// The QueueBinding to create for it in Kubernetes.
    pub binding: Option<Object>,
    pub pod_sets: Vec<PodSet>,
    /// Why it cannot be admitted.
    pub problem: Option<String>,
}

#[derive(PartialEq)]
pub struct PodSet {
    pub role: String,
    pub placeholders: u32,
    pub starts_later: bool,
    /// A pod as the webhook would leave it. Null unless the workload needs placeholders.
    pub pod: Value,
}

pub struct Workload {
    pub kind: &'static WorkloadKind,
    pub namespace: String,
    pub name: String,
    pub created: String,
    pub description: Description,
    /// Each with the position of its pod set.
    pub placeholders: BTreeMap<Uuid, usize>,
    /// It has no placeholders before this, since its pods did not come or it could not be resumed.
    pub backs_off_until: Option<Instant>,
}

#[derive(Default)]
pub struct Workloads {
    pub by_uid: HashMap<Uuid, Workload>,
    /// Each workload's pods, with the positions of their pod sets.
    pub members: HashMap<Uuid, BTreeMap<Uuid, usize>>,
    /// For each new pod or placeholder that has yet to be stored, the one in the ledger that it replaces.
    pub predecessors: HashMap<Uuid, Uuid>,
    /// The workloads that may need resuming or suspending.
    pub to_check: HashSet<Uuid>,
    /// The workloads that may need a QueueBinding, an annotation or an Event.
    pub to_reconcile: HashSet<Uuid>,
}

impl Workload {
    pub fn reference(&self, uid: Uuid) -> ObjectReference {
        object_reference(self.kind.into(), &self.namespace, &self.name, &uid.to_string())
    }

    /// The placeholders of the pods that are created as soon as it is resumed.
    pub fn first_placeholders(&self) -> impl Iterator<Item = Uuid> {
        let comes_first = |position: usize| {
            self.description.pod_sets.get(position).is_none_or(|set| !set.starts_later)
        };
        self.placeholders
            .iter()
            .filter(move |(_, position)| comes_first(**position))
            .map(|(uid, _)| *uid)
    }

    /// Applies `change`, and records whether the workload runs by Berth's leave.
    fn patch(&self, uid: Uuid, is_resumed: bool, mut change: Value) -> Call {
        json_patch::merge(
            &mut change,
            &json!({"metadata": {"uid": uid, "annotations": {names::RESUMED: is_resumed.to_string()}}}),
        );
        Call::merge(berth_kube::Resource::from(self.kind).path(&self.namespace, &self.name), change)
    }

    /// The call fails if the workload has changed since `version`, as when its user has held it.
    pub fn resume(&self, uid: Uuid, version: &str) -> Call {
        let mut change = self.kind.suspend_patch(false);
        change["metadata"]["resourceVersion"] = version.into();
        self.patch(uid, true, change)
    }

    pub fn annotate_as_resumed(&self, uid: Uuid, version: &str) -> Call {
        self.patch(uid, true, json!({"metadata": {"resourceVersion": version}}))
    }
}

/// Kueue has handed the workload to another cluster, and its controller here leaves it alone.
fn is_for_another_cluster(object: &Value) -> bool {
    let managers = [&object["spec"]["managedBy"], &object["spec"]["runPolicy"]["managedBy"]];
    managers.into_iter().any(|manager| manager == "kueue.x-k8s.io/multikueue")
}

impl View {
    /// Looks at each workload that has changed. `is_stored` says whether the ledger has a pod.
    pub fn update_workloads(&mut self, is_stored: &dyn Fn(&Uuid) -> bool) {
        for uid in std::mem::take(&mut self.owners.due) {
            let before = self.workloads.by_uid.remove(&uid);
            let Some(mut workload) = self.read_workload(uid, before.as_ref()) else {
                for placeholder in
                    before.into_iter().flat_map(|before| before.placeholders.into_keys())
                {
                    self.remove_placeholder(placeholder);
                }
                continue;
            };
            if let Some(binding) = workload
                .description
                .binding
                .as_ref()
                .filter(|binding| self.catalog.has(&binding.key))
            {
                self.catalog.imply(binding);
            }
            if before
                .as_ref()
                .is_none_or(|before| before.description.state != workload.description.state)
            {
                // Its finished pods are in the ledger only while it is not queued.
                self.changed
                    .pods
                    .extend(self.workloads.members.get(&uid).into_iter().flat_map(BTreeMap::keys));
            }
            self.update_placeholders(uid, &mut workload, before, is_stored);
            self.workloads.by_uid.insert(uid, workload);
            self.workloads.to_check.insert(uid);
            self.workloads.to_reconcile.insert(uid);
        }
    }

    /// `None` for an owner that has ended, cannot be suspended, or is part of another workload.
    fn read_workload(&self, uid: Uuid, before: Option<&Workload>) -> Option<Workload> {
        let owner = self.owners.live(uid)?;
        let object = owner.object.as_ref()?;
        let kind = self.kinds.of(object).filter(|kind| kind.can_suspend(object))?;
        let is_part = owner
            .controller
            .as_ref()
            .is_some_and(|above| self.kinds.find(&above.api_version, &above.kind).is_some());
        if is_part || is_for_another_cluster(object) {
            return None;
        }
        let description = self.describe(uid, kind, object, before).unwrap_or_else(|error| {
            let is_meant_for_berth =
                Metadata::of(object).is_ok_and(|metadata| metadata.queue().is_some());
            Description {
                is_suspended: kind.is_suspended(object),
                problem: is_meant_for_berth.then(|| error.to_string()),
                ..Description::default()
            }
        });
        Some(Workload {
            kind,
            namespace: text(&object["metadata"]["namespace"]).to_owned(),
            name: text(&object["metadata"]["name"]).to_owned(),
            created: text(&object["metadata"]["creationTimestamp"]).to_owned(),
            description,
            placeholders: BTreeMap::new(),
            backs_off_until: before
                .and_then(|before| before.backs_off_until)
                .filter(|until| *until > Instant::now()),
        })
    }

    fn describe(
        &self,
        uid: Uuid,
        kind: &WorkloadKind,
        object: &Value,
        before: Option<&Workload>,
    ) -> Result<Description, FieldError> {
        let source = self.workload_source(uid, kind, object)?;
        let workload = source.read(&Metadata::default(), &self.related)?;
        let annotations = &object["metadata"]["annotations"];
        let resumed = annotations[names::RESUMED].as_str();
        let has_our_pods =
            self.workloads.members.get(&uid).is_some_and(|members| !members.is_empty());
        let is_ours = self.routes_workload(&workload) || has_our_pods || resumed.is_some();
        let is_suspended = kind.is_suspended(object);
        // A user may suspend a workload before its annotation has been written.
        let has_run = !is_suspended
            || before
                .is_some_and(|before| before.description.needs_annotation && resumed.is_none());
        let asks_for_admission =
            resumed == Some("false") || (resumed.is_none() && workload.names_queue);
        let is_queued =
            is_ours && asks_for_admission && !has_run && annotations[names::HOLD] != "true";
        let state = match (is_ours && !is_suspended, is_queued) {
            (true, _) => State::Running,
            (_, true) => State::Queued,
            _ => State::Held,
        };

        let names_berth = object["metadata"]["labels"][names::QUEUE_LABEL].is_string();
        let has_placeholders =
            state == State::Queued || (state == State::Running && before.is_none());
        let mut pod_sets = Vec::new();
        for (position, set) in workload.pod_sets.iter().enumerate() {
            pod_sets.push(PodSet {
                role: set.role.clone(),
                // A gang that a template names may need every pod.
                placeholders: if workload.names_gang {
                    set.remaining
                } else {
                    workload.minimums[position]
                },
                starts_later: set.starts_later,
                pod: if has_placeholders {
                    self.placeholder_pod(&workload, position)?
                } else {
                    Value::Null
                },
            });
        }
        let problem = if pod_sets.is_empty() {
            Some("it has no pod template".to_owned())
        } else if pod_sets.iter().any(|set| set.placeholders > berth_model::limits::GANG_MEMBERS) {
            Some(format!(
                "it has more pods than the {} that can be admitted at once",
                berth_model::limits::GANG_MEMBERS
            ))
        } else {
            (!is_ours && names_berth).then(|| {
                "its pods are for another scheduler; set schedulerName: berth in every template"
                    .to_owned()
            })
        };
        let problem = problem.filter(|_| is_suspended && (is_ours || names_berth));
        let binding =
            workload.binding(0, None).filter(|_| workload.names_queue && (is_ours || names_berth));
        Ok(Description {
            state: if problem.is_some() { State::Held } else { state },
            is_suspended,
            needs_annotation: is_ours && has_run && asks_for_admission,
            needs_booking: state == State::Running
                && resumed.is_none()
                && pod_sets.iter().any(|set| set.starts_later),
            starts_together: if workload.names_gang || pod_sets.iter().any(|set| set.starts_later) {
                0
            } else {
                pod_sets.iter().map(|set| set.placeholders as usize).sum()
            },
            binding: binding.map(|binding| binding_object(0, source.namespace(), binding)),
            pod_sets,
            problem,
        })
    }

    /// A workload's pod has finished, or with `is_gone` has been deleted.
    pub(super) fn member_ended(&mut self, workload: Uuid, pod: Uuid, is_gone: bool) {
        if self.state_of(workload) == State::Queued {
            self.owners.due.insert(workload);
        } else if is_gone && let Some(members) = self.workloads.members.get_mut(&workload) {
            members.remove(&pod);
        }
    }

    pub fn state_of(&self, workload: Uuid) -> State {
        self.workloads
            .by_uid
            .get(&workload)
            .map_or(State::Held, |workload| workload.description.state)
    }

    /// The pods of a workload that run, or may yet.
    pub fn live_members(&self, workload: Uuid) -> impl Iterator<Item = Uuid> {
        let members = self.workloads.members.get(&workload).into_iter().flat_map(BTreeMap::keys);
        members.copied().filter(|uid| self.pods.get(uid).is_some_and(|pod| pod.is_live()))
    }

    /// The call fails if the workload has changed meanwhile, as when its user has suspended it.
    pub fn suspension(&self, uid: Uuid) -> Option<Call> {
        let workload = self.workloads.by_uid.get(&uid)?;
        let mut change = workload.kind.suspend_patch(true);
        change["metadata"]["resourceVersion"] = self.owners.live(uid)?.version.as_str().into();
        Some(workload.patch(uid, false, change))
    }

    pub fn succeeded_members(&self, workload: Uuid) -> usize {
        let members = self.workloads.members.get(&workload).into_iter().flat_map(BTreeMap::keys);
        members
            .filter(|uid| {
                self.pods.get(uid).is_some_and(|pod| pod.outcome == Some(Outcome::Succeeded))
            })
            .count()
    }

    pub fn has_bound_members(&self, workload: Uuid) -> bool {
        self.live_members(workload).any(|uid| self.pods[&uid].node.is_some())
    }

    /// A queued workload's finished pods are kept out of the ledger. They would count toward its
    /// gang's minimum, and its placeholders could then be placed one by one.
    pub fn is_withdrawn(&self, uid: Uuid) -> bool {
        let member_of =
            self.pods.get(&uid).filter(|pod| pod.outcome.is_some()).and_then(|pod| pod.member_of());
        member_of.is_some_and(|member_of| self.state_of(member_of.workload) == State::Queued)
    }
}
