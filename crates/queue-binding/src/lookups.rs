//! Look-ups of bindings and free resources, built on the ledger.

use berth_bus::{Code, Failure, pb, uuid_from};
use berth_ledger::{Filter, Ledger};
use berth_manifest::Metadata;
use berth_model::amounts::Amounts;
use berth_model::names;
use berth_model::pod::PodUid;
use berth_model::queue::{BindingKey, BindingPhase};
use berth_model::records::BindingRecord;
use futures_util::{StreamExt, TryStreamExt};

/// A page of bindings must fit in one message.
const PAGE_BYTES: usize = 500_000;
const ANNOTATION_BYTES_MAX: usize = 256 << 10;

#[derive(Clone)]
pub struct Lookups(pub Ledger);

fn message(record: &BindingRecord) -> pb::QueueBinding {
    let BindingRecord { binding, scheduled, waiting, .. } = record;
    pb::QueueBinding {
        namespace: binding.key.namespace.clone(),
        name: binding.key.name.clone(),
        queue: binding.spec.queue.clone(),
        min_member: binding.spec.min_member,
        phase: format!("{:?}", BindingPhase::of(*scheduled, *waiting)),
        scheduled: *scheduled,
        pending: *waiting,
        object_json: berth_manifest::render::binding(record).to_string(),
    }
}

fn or_default(namespace: String) -> String {
    if namespace.is_empty() { names::DEFAULT_NAMESPACE.to_owned() } else { namespace }
}

fn not_found(what: &str, name: impl std::fmt::Display) -> Failure {
    Failure::new(Code::NotFound, format!("{what} {name} does not exist"))
}

impl Lookups {
    pub async fn binding_of_pod(
        self,
        request: pb::GetQueueBinding,
    ) -> Result<pb::QueueBinding, Failure> {
        let pod = request.pod.unwrap_or_default();
        let no_label = || {
            Failure::new(
                Code::NoLabel,
                format!("pod {} has no label {}", pod.name, names::BINDING_LABEL),
            )
        };
        let metadata =
            Metadata::new(pod.labels.clone(), Default::default(), &Default::default()).ok();
        let name = metadata.as_ref().and_then(Metadata::binding).ok_or_else(no_label)?.to_owned();
        self.binding_by_name(pb::GetQueueBindingByName { namespace: pod.namespace, name }).await
    }

    pub async fn binding_by_name(
        self,
        request: pb::GetQueueBindingByName,
    ) -> Result<pb::QueueBinding, Failure> {
        let key = BindingKey { namespace: or_default(request.namespace), name: request.name };
        let filter = Filter {
            namespaces: Some(vec![key.namespace.clone()]),
            name: Some(key.name.clone()),
            ..Filter::default()
        };
        let found: Vec<_> = self.0.bindings(&filter, None).try_collect().await?;
        found
            .first()
            .map(|(_, record)| message(record))
            .ok_or_else(|| not_found("QueueBinding", key))
    }

    pub async fn bindings_of_queue(
        self,
        request: pb::GetQueueBindingListFromQueue,
    ) -> Result<pb::QueueBindingList, Failure> {
        let mut records = self.0.bindings(&Filter::default(), Some(&request.queue)).enumerate();
        let mut list = pb::QueueBindingList::default();
        let mut bytes = 0;
        while let Some((position, record)) = records.next().await {
            let (_, record) = record?;
            if bytes > PAGE_BYTES {
                list.next_offset = Some(position as u32);
                break;
            }
            if position >= request.offset as usize {
                let binding = message(&record);
                bytes += 2 * binding.object_json.len();
                list.bindings.push(binding);
            }
        }
        Ok(list)
    }

    pub async fn annotate(self, request: pb::AnnotatePod) -> Result<pb::Annotated, Failure> {
        for key in request.set.keys().chain(&request.remove) {
            berth_manifest::check_annotation_key(key).map_err(Failure::invalid)?;
        }
        if request.set.values().any(|value| value.contains('\0'))
            || request.set.values().map(String::len).sum::<usize>() > ANNOTATION_BYTES_MAX
        {
            return Err(Failure::invalid(format!(
                "set: values hold at most {ANNOTATION_BYTES_MAX} bytes, and no NUL"
            )));
        }
        let uid = (!request.uid.is_empty())
            .then(|| uuid_from("uid", &request.uid))
            .transpose()?
            .map(PodUid);
        let removed = request.remove.into_iter().map(|key| (key, None));
        let patch =
            removed.chain(request.set.into_iter().map(|(key, value)| (key, Some(value)))).collect();
        let namespace = or_default(request.namespace);
        if !self.0.annotate_pod((&namespace, &request.name), uid, &patch).await? {
            return Err(not_found("Pod", format_args!("{namespace}/{}", request.name)));
        }
        Ok(pb::Annotated {})
    }

    pub async fn available(
        self,
        request: pb::GetNodeAvailableResource,
    ) -> Result<pb::Resources, Failure> {
        self.available_without(request.node, None).await
    }

    pub async fn available_to_binding(
        self,
        request: pb::GetAvailableNodeResources,
    ) -> Result<pb::Resources, Failure> {
        let binding =
            BindingKey { namespace: or_default(request.namespace), name: request.binding };
        self.available_without(request.node, Some(&binding)).await
    }

    async fn available_without(
        self,
        node: String,
        binding: Option<&BindingKey>,
    ) -> Result<pb::Resources, Failure> {
        let usages = self.0.node_usages(std::slice::from_ref(&node), binding).await?;
        let usage = usages.first().ok_or_else(|| not_found("Node", &node))?;
        Ok(pb::Resources { resources: usage.available().to_quantities() })
    }

    pub async fn check(self, request: pb::CheckResources) -> Result<pb::ResourceCheck, Failure> {
        let mut shortfall = berth_manifest::parse_amounts("resources", &request.resources)
            .map_err(Failure::invalid)?;
        for usage in self.0.node_usages(&request.nodes, None).await? {
            shortfall.add_all(&usage.available(), -1);
            if usage.free(names::PODS).is_none() {
                shortfall.take(names::PODS);
            }
        }
        let shortfall: Amounts = shortfall.iter().filter(|(_, amount)| *amount > 0).collect();
        Ok(pb::ResourceCheck { shortfall: shortfall.to_quantities() })
    }
}
