//! A pod's claims: which they are, what they ask for, and what they have been given.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use berth_model::constraints::NodeSelectorTerm;
use berth_model::dra::{
    Alternative, ClaimAllocation, ClaimSpec, DeviceCount, DeviceRequest, ExtendedRequest, PodClaim,
    PodClaims,
};
use berth_model::error::FieldError;
use berth_model::quantity::Quantity;
use berth_model::reason::{Cause, Reason};
use berth_model::text::sanitize;
use berth_model::{limits, names};
use serde_json::Value;
use uuid::Uuid;

use super::requests::Requests;
use super::{ClaimKey, DeviceObjects};
use crate::json::{containers_of, items, text};
use crate::syntax::quoted;

/// What a pod's spec and status say of its claims.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ClaimReferences {
    entries: Vec<Entry>,
    /// The claim of its extended resources, and those resources.
    extended: Option<(ClaimKey, Vec<String>)>,
}

/// An entry of `spec.resourceClaims`.
#[derive(Clone, Debug, PartialEq)]
struct Entry {
    name: String,
    template: Option<ClaimKey>,
    /// `None` until Kubernetes has made the template's claim.
    claim: Option<ClaimKey>,
}

impl ClaimReferences {
    pub fn of(pod: &Value, status: &Value) -> Self {
        let namespace = pod["metadata"]["namespace"].as_str().unwrap_or(names::DEFAULT_NAMESPACE);
        let key = |name: &Value| Some(ClaimKey::new(namespace, name.as_str()?));
        let entries = items(&pod["spec"]["resourceClaims"]).iter().filter_map(|entry| {
            let mut statuses = items(&status["resourceClaimStatuses"]).iter();
            let claim = match statuses.find(|status| status["name"] == entry["name"]) {
                // A status without a claim says that none is needed.
                Some(status) => Some(key(&status["resourceClaimName"])?),
                None => key(&entry["resourceClaimName"]),
            };
            let template = key(&entry["resourceClaimTemplateName"]);
            Some(Entry { name: text(&entry["name"]).to_owned(), template, claim })
        });
        let status = &status["extendedResourceClaimStatus"];
        let extended = key(&status["resourceClaimName"]).map(|claim| {
            let mappings = items(&status["requestMappings"]).iter();
            let mut resources: Vec<String> =
                mappings.map(|mapping| text(&mapping["resourceName"]).to_owned()).collect();
            resources.sort();
            resources.dedup();
            (claim, resources)
        });
        Self { entries: entries.collect(), extended }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.extended.is_none()
    }

    pub fn keys(&self) -> impl Iterator<Item = &ClaimKey> {
        self.entries.iter().filter_map(|entry| entry.claim.as_ref()).chain(self.extended())
    }

    pub fn templates(&self) -> impl Iterator<Item = &ClaimKey> {
        self.entries.iter().filter_map(|entry| entry.template.as_ref())
    }

    /// The claim of the entry called `name`, once it is known.
    pub fn key_of(&self, name: &str) -> Option<&ClaimKey> {
        self.entries.iter().find(|entry| entry.name == name)?.claim.as_ref()
    }

    pub fn extended(&self) -> Option<&ClaimKey> {
        self.extended.as_ref().map(|(claim, _)| claim)
    }
}

/// What claims add to a pod.
#[derive(Clone, Debug, Default)]
pub struct ResolvedClaims {
    pub claims: PodClaims,
    /// See [`berth_model::constraints::Constraints::claims`].
    pub node_selectors: Vec<Vec<NodeSelectorTerm>>,
    pub blocker: Option<Reason>,
    /// Empty for a pod that has no node.
    pub allocated: Vec<ClaimAllocation>,
}

fn unavailable(message: String) -> Reason {
    Reason::new(Cause::ResourceClaimUnavailable, sanitize(&message))
}

fn unsupported(kind: &str, name: &str, error: &FieldError) -> Reason {
    let message =
        format!("Berth cannot honour {kind} {}, and will not ignore it: {error}", quoted(name));
    Reason::new(Cause::UnsupportedConstraint, sanitize(&message))
}

impl DeviceObjects {
    /// `owner` is the pod's UID, if it must wait until Kubernetes has made its templates' claims.
    pub fn resolve(
        &self,
        pod: &Value,
        references: &ClaimReferences,
        node: Option<&str>,
        owner: Option<Uuid>,
    ) -> ResolvedClaims {
        let mut resolved = ResolvedClaims::default();
        resolved.claims.extended = self.extended_requests(pod);
        resolved.blocker = (references.entries.iter())
            .try_for_each(|entry| self.add(entry, owner, &mut resolved))
            .and_then(|()| check_limits(&resolved.claims))
            .and_then(|()| self.add_estimates(&mut resolved.claims))
            .err();
        if let Some(node) = node {
            resolved.allocated = self.allocated(references, node);
        }
        if resolved.blocker.is_some() {
            resolved.claims = PodClaims::default();
        }
        resolved
    }

    fn add(
        &self,
        entry: &Entry,
        owner: Option<Uuid>,
        resolved: &mut ResolvedClaims,
    ) -> Result<(), Reason> {
        let name = entry.name.clone();
        let found = entry.claim.as_ref().and_then(|key| Some((key, self.claims.get(key)?)));
        let Some((key, claim)) = found else {
            let spec = Arc::new(self.spec_of_template(entry, owner.is_none())?);
            resolved.claims.claims.push(PodClaim { name, shared: None, spec, allocated: None });
            return Ok(());
        };
        let problem =
            |what: &str| unavailable(format!("its ResourceClaim {} {what}", quoted(&key.name)));
        let shared = entry.template.is_none().then_some(claim.uid);
        if claim.is_being_deleted {
            return Err(problem("is being deleted"));
        }
        if shared.is_none() && owner.is_some() && claim.owner != owner {
            return Err(problem("was made for another pod"));
        }
        if shared.is_some() && resolved.claims.claims.iter().any(|other| other.shared == shared) {
            return Ok(());
        }
        let allocated = claim.results.clone().filter(|_| shared.is_some());
        let spec = if allocated.is_some() {
            resolved.node_selectors.push(claim.node_selector.clone());
            // Its class may be gone, and its spec only tells what kind of devices it has.
            self.spec_of(key).unwrap_or_default()
        } else {
            self.spec_of(key)?
        };
        resolved.claims.claims.push(PodClaim { name, shared, spec: Arc::new(spec), allocated });
        Ok(())
    }

    /// What a claim asks for, as its classes are now. It has no estimates.
    pub fn spec_of(&self, key: &ClaimKey) -> Result<ClaimSpec, Reason> {
        let claim = self.claims.get(key).ok_or_else(|| missing("ResourceClaim", &key.name))?;
        let requests =
            claim.requests().map_err(|it| unsupported("ResourceClaim", &key.name, &it))?;
        self.with_classes(&requests)
    }

    /// For an entry that has no claim yet.
    fn spec_of_template(&self, entry: &Entry, will_do: bool) -> Result<ClaimSpec, Reason> {
        const KIND: &str = "ResourceClaimTemplate";
        let Some(key) = &entry.template else {
            let name = entry.claim.as_ref().map_or("", |key| &key.name);
            return Err(missing("ResourceClaim", name));
        };
        match self.templates.get(key).ok_or_else(|| missing(KIND, &key.name))? {
            _ if !will_do => Err(unavailable(format!(
                "Kubernetes has yet to make a ResourceClaim from template {}",
                quoted(&key.name)
            ))),
            Ok(requests) => self.with_classes(requests),
            Err(error) => Err(unsupported(KIND, &key.name, &error.clone().under("spec.spec"))),
        }
    }

    fn with_classes(&self, Requests(spec): &Requests) -> Result<ClaimSpec, Reason> {
        let mut spec = spec.clone();
        for alternative in spec.requests.iter_mut().flat_map(|request| &mut request.alternatives) {
            self.add_class(alternative)?;
        }
        Ok(spec)
    }

    fn add_class(&self, alternative: &mut Alternative) -> Result<(), Reason> {
        let name = &alternative.class;
        let class = self.classes.get(name).ok_or_else(|| missing("DeviceClass", name))?;
        let class = class.as_ref().map_err(|error| unsupported("DeviceClass", name, error))?;
        alternative.class_selectors = class.selectors.clone();
        Ok(())
    }

    fn add_estimates(&self, claims: &mut PodClaims) -> Result<(), Reason> {
        for PodClaim { spec, allocated, .. } in &mut claims.claims {
            let requests = &mut Arc::make_mut(spec).requests;
            for alternative in requests.iter_mut().flat_map(|request| &mut request.alternatives) {
                alternative.estimate = self.estimate(alternative);
                let needs_all = allocated.is_none() && alternative.count == DeviceCount::All;
                if needs_all && alternative.estimate.matches_remote {
                    let message = format!(
                        "its request {} needs all matching devices, and Berth does not allocate those that belong to no one node",
                        alternative.name
                    );
                    return Err(Reason::new(Cause::UnsupportedConstraint, message));
                }
            }
        }
        Ok(())
    }

    /// Of several classes that name a resource, the newest serves it, and of those the first by name.
    fn class_serving<'a>(&'a self, resource: &'a str) -> Option<&'a str> {
        resource.strip_prefix(names::DEVICE_CLASS_PREFIX).or_else(|| {
            let classes =
                self.classes.iter().filter_map(|(name, it)| Some((name, it.as_ref().ok()?)));
            let serving =
                classes.filter(|(_, it)| it.extended_resource.as_deref() == Some(resource));
            Some(serving.rev().max_by_key(|(_, class)| &class.created)?.0)
        })
    }

    fn extended_requests(&self, pod: &Value) -> Vec<ExtendedRequest> {
        let [mut of_init, mut of_sidecars, mut of_main] = [const { Vec::new() }; 3];
        let init_containers = items(&pod["spec"]["initContainers"]).len();
        for (index, container) in
            containers_of(pod).enumerate().filter(|_| !self.classes.is_empty())
        {
            let requests = match container["restartPolicy"].as_str() {
                _ if index >= init_containers => &mut of_main,
                Some("Always") => &mut of_sidecars,
                _ => &mut of_init,
            };
            let lists = ["limits", "requests"].map(|list| container["resources"][list].as_object());
            let amounts: BTreeMap<_, _> = lists.into_iter().flatten().flatten().collect();
            for (position, (resource, amount)) in amounts.into_iter().enumerate() {
                let name = format!("container-{index}-request-{position}");
                requests.extend(self.request_for(name, resource, amount).map(|request| {
                    let container = text(&container["name"]).to_owned();
                    let resource = resource.clone();
                    ExtendedRequest { container, resource, request, reused_by: Vec::new() }
                }));
            }
        }
        [of_sidecars, with_init_containers(of_main, of_init)].concat()
    }

    /// `None` if no class serves the resource with any device.
    fn request_for(&self, name: String, resource: &str, amount: &Value) -> Option<DeviceRequest> {
        let class = self.class_serving(resource)?.to_owned();
        let amount = amount.as_str().map_or_else(|| amount.to_string(), str::to_owned);
        let count = u32::try_from(amount.parse::<Quantity>().ok()?.units()).ok()?;
        let mut alternative = Alternative {
            name: name.clone(),
            class,
            count: DeviceCount::Exactly(Some(count).filter(|count| *count > 0)?),
            needs_whole_cards: resource == names::GPU,
            ..Alternative::default()
        };
        self.add_class(&mut alternative).ok()?;
        alternative.estimate = self.estimate(&alternative);
        // A pod that can only get a plugin's devices is planned faster without the request.
        (alternative.estimate.matches_local || self.are_slices_unknown())
            .then(|| DeviceRequest { name, alternatives: vec![alternative] })
    }

    /// What Kubernetes has allocated to the claims of a pod on `node`. A pod that was bound by hand
    /// may name a claim of another node, which it cannot use.
    pub fn allocated(&self, references: &ClaimReferences, node: &str) -> Vec<ClaimAllocation> {
        let mut allocated = Vec::<ClaimAllocation>::new();
        for Entry { name, template, claim } in &references.entries {
            let claim = claim.as_ref().filter(|key| !self.is_on_another_node(key, node));
            let booking = claim.and_then(|key| self.claims.get(key)?.booking());
            let Some(mut booking) = booking else { continue };
            booking.name = name.clone();
            booking.shared.take_if(|_| template.is_some());
            if booking.shared.is_none() || allocated.iter().all(|it| it.shared != booking.shared) {
                allocated.push(booking);
            }
        }
        if let Some((key, replaces)) = references.extended.clone()
            && let Some(results) = self.claims.get(&key).and_then(|claim| claim.results.clone())
        {
            allocated.push(ClaimAllocation { results, replaces, ..ClaimAllocation::default() });
        }
        allocated
    }
}

fn check_limits(claims: &PodClaims) -> Result<(), Reason> {
    let requests: usize = claims.claims.iter().map(|claim| claim.spec.requests.len()).sum();
    let message = if requests + claims.extended.len() > limits::DEVICE_REQUESTS_PER_POD {
        format!("it has over {} device requests", limits::DEVICE_REQUESTS_PER_POD)
    } else if claims.selector_cost() > limits::SELECTOR_COST_PER_POD {
        let most = limits::SELECTOR_COST_PER_POD;
        format!("its selectors together could take over {most} operations for one device")
    } else {
        return Ok(());
    };
    Err(Reason::new(Cause::UnsupportedConstraint, message))
}

fn missing(kind: &str, name: &str) -> Reason {
    unavailable(format!("its {kind} {} was not found", quoted(name)))
}

/// An init container runs alone, so it uses the smallest of `requests` that has enough devices.
/// Kubernetes 1.34 maps a container's resource to just one request.
fn with_init_containers(
    mut requests: Vec<ExtendedRequest>,
    mut of_init: Vec<ExtendedRequest>,
) -> Vec<ExtendedRequest> {
    let count = |extended: &ExtendedRequest| extended.request.alternatives[0].count.at_least();
    of_init.sort_by_key(|init| Reverse(count(init)));
    for init in of_init {
        let alike = requests.iter_mut().filter(|other| other.resource == init.resource);
        match alike.filter(|other| count(other) >= count(&init)).min_by_key(|other| count(other)) {
            Some(other) => other.reused_by.push(init.container),
            None => requests.push(init),
        }
    }
    requests
}
