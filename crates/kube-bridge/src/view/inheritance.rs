//! What a pod gets from its chain of owners.

use berth_kube::Resource;
use berth_manifest::{Metadata, Workload, WorkloadKind, WorkloadSource, text};
use berth_model::error::FieldError;
use berth_model::job::ImpliedBinding;
use serde_json::Value;
use uuid::Uuid;

use super::pods::Membership;
use super::{Pod, View};

#[derive(Default)]
pub struct Inheritance {
    pub metadata: Metadata,
    pub binding: Option<ImpliedBinding>,
    /// Set if the workload can be suspended.
    pub member_of: Option<Membership>,
    /// The workload is one that Berth resumes and suspends.
    pub is_admitted_by_berth: bool,
}

fn in_owner(owner: &Value) -> impl Fn(FieldError) -> FieldError {
    move |error| {
        FieldError::new(
            "",
            format!("its {} {}: {error}", text(&owner["kind"]), owner["metadata"]["name"]),
        )
    }
}

impl View {
    /// A workload of a kind that Berth may not watch cannot be suspended either.
    pub(super) fn workload_source<'a>(
        &'a self,
        uid: Uuid,
        kind: &'a WorkloadKind,
        object: &'a Value,
    ) -> Result<WorkloadSource<'a>, FieldError> {
        let mut source =
            WorkloadSource::new(kind, object, self.owners.child_of(uid), &self.related)?;
        source.can_suspend &= self.is_served(Resource::from(kind));
        Ok(source)
    }

    /// Whether all of the workload's pods will be Berth's.
    pub(super) fn routes_workload(&self, workload: &Workload) -> bool {
        let namespace = workload.source.namespace();
        self.schedules_all_pods
            || workload.scheduler_names().all(|scheduler| self.routes(namespace, scheduler))
    }

    /// The schedulers that an owner's templates name. Empty if its kind has no row.
    pub fn schedulers_of(&self, owner: Uuid) -> Vec<String> {
        let read = || {
            let object = self.owners.object(owner)?;
            let source = self.workload_source(owner, self.kinds.of(object)?, object).ok()?;
            let workload = source.read(&Metadata::default(), &self.related).ok()?;
            Some(workload.scheduler_names().map(str::to_owned).collect())
        };
        read().unwrap_or_default()
    }

    /// The position of the highest owner that has a row. What a pod creates is no part of that pod's
    /// workload, except in a kind with groups, whose leaders own their workers.
    fn workload_among(&self, owners: &[(Uuid, &Value)]) -> Option<usize> {
        let first_pod =
            owners.iter().position(|(_, owner)| owner["kind"] == "Pod").unwrap_or(owners.len());
        (0..owners.len()).rfind(|at| {
            self.kinds
                .of(owners[*at].1)
                .is_some_and(|kind| *at < first_pod || kind.groups.is_some())
        })
    }

    pub(super) fn inheritance(&self, pod: &Pod, labels: &Value) -> Result<Inheritance, FieldError> {
        let ancestry = self.owners.ancestry(pod.owner.as_ref());
        let owners: Vec<(Uuid, &Value)> = ancestry
            .filter_map(|owner| Some((owner.uid, self.owners.object(owner.uid)?)))
            .collect();
        let metadata_of = |owners: &[(Uuid, &Value)]| {
            let mut metadata = Metadata::default();
            for (_, owner) in owners {
                metadata.inherit(&self.related.owner_metadata(owner).map_err(in_owner(owner))?);
            }
            Ok::<_, FieldError>(metadata)
        };
        let Some(position) = self.workload_among(&owners).or((!owners.is_empty()).then_some(0))
        else {
            return Ok(Inheritance::default());
        };
        let (uid, object) = owners[position];
        let source = match self.kinds.of(object) {
            Some(kind) => self.workload_source(uid, kind, object).map_err(in_owner(object))?,
            None => WorkloadSource::unlisted(object),
        };
        let above = metadata_of(&owners[position + 1..])?;
        let workload = source.read(&above, &self.related).map_err(in_owner(object))?;
        let pod_set = workload.pod_set_of(labels);
        let (of_workload, binding) = workload.membership(pod_set, workload.group_of(labels));
        let mut metadata = metadata_of(&owners[..position])?;
        metadata.inherit(&of_workload);
        Ok(Inheritance {
            metadata,
            binding,
            member_of: pod_set
                .filter(|_| source.can_suspend)
                .map(|pod_set| Membership { workload: uid, pod_set }),
            is_admitted_by_berth: source.can_suspend
                && workload.names_queue
                && self.routes_workload(&workload),
        })
    }
}
