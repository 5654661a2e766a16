//! Creating pods, and editing them.

use std::sync::Arc;

use berth_model::pod::{PodPhase, PodUid};

use super::gates::behind;
use super::overlay::Overlay;
use crate::command::{PodEdit, PreboundPod, Workload};
use crate::pod::{NameClash, NewPod, PodRow, PodTemplate};
use crate::rejection::Rejection;

impl Overlay<'_> {
    pub fn submit(&mut self, workloads: Vec<Workload>) {
        for workload in workloads {
            match workload {
                Workload::Pod { name, template, trace } => {
                    let uid = self.delta.ids.pod();
                    self.create_pod(uid, name, &template).trace = trace;
                }
                Workload::Job(mut job) => {
                    job.progress.gates = job.spec.gates.clone();
                    self.advance_job(*job, &[]);
                }
            }
        }
    }

    pub fn create_pod(
        &mut self,
        uid: PodUid,
        name: String,
        template: &Arc<PodTemplate>,
    ) -> &mut NewPod {
        let template = behind(template, &template.gates);
        let row = PodRow {
            uid,
            namespace: template.lane.namespace.clone(),
            name,
            lane: template.lane.id,
            gang: template.lane.gang(),
            job: None,
            is_mirrored: template.source.mirror_digest.is_some(),
            duration: template.duration,
            attempt: 0,
            evictions: 0,
            moves: 0,
            queued_at: self.now,
            outcome: template.outcome,
            failure: None,
            is_recovered: false,
            gates: template.gates.clone(),
            retry_policy: template.retry_policy,
            retries: 0,
        };
        self.allocate_if_prebound(uid, &template);
        let pods = &mut self.delta.new_pods;
        pods.push_mut(NewPod {
            row,
            template,
            trace: None,
            if_name_is_taken: NameClash::Fail,
            predecessor: None,
        })
    }

    /// The allocation follows with the transaction's other changes of usage.
    pub fn allocate_if_prebound(&mut self, uid: PodUid, template: &PodTemplate) {
        if let Some(node) = &template.node
            && template.outcome.is_none()
        {
            self.delta.follow_ups.usage.prebound.push(PreboundPod {
                uid,
                node: node.clone(),
                lane: template.lane.clone(),
                priority: template.priority,
                named_cards: template.named_cards.clone(),
                allocated_claims: template.allocated_claims.clone(),
                is_terminating: false,
            });
        }
    }

    pub fn edit(&mut self, edits: Vec<PodEdit>) -> Result<(), Rejection> {
        for PodEdit { uid, template, refusal_if_started } in edits {
            if let Some(refusal) = refusal_if_started
                && self.phase(uid).is_some_and(|phase| phase != PodPhase::Waiting)
            {
                return Err(refusal.into());
            }
            self.set_template(uid, template);
        }
        Ok(())
    }

    /// The pod's allocation takes on its new labels too, since other pods' affinity reads them there.
    pub fn set_template(&mut self, uid: PodUid, template: Arc<PodTemplate>) {
        let Some(pod) = self.pod_mut(uid) else { return };
        let template = behind(&template, &pod.gates);
        pod.lane = template.lane.id;
        pod.gang = template.lane.gang();
        pod.duration = template.duration;

        let attributes = &template.lane.shape.attributes;
        if self.allocation(uid).is_some_and(|allocation| allocation.meta.attributes != *attributes)
            && let Some(allocation) = self.allocation_mut(uid)
        {
            allocation.meta.attributes = attributes.clone();
        }
        self.delta.templates.insert(uid, template);
    }
}
