//! Which of a node's devices could serve one alternative of a request, were they free.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::allocation::DeviceResult;
use super::device::{Device, DeviceKind, NodeDevices, Unusable};
use super::request::{Alternative, DeviceCount, Estimate, PodClaims};
use super::selector::DeviceSelector;
use crate::amounts::Amounts;
use crate::names;

/// The first test that a device fails. Variants are in the order of the tests.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Rejection {
    Class,
    /// The position of one of the request's selectors.
    Selector(usize),
    Capacity,
    Unusable(Unusable),
    Taint,
}

/// A selector that could not be evaluated for a device.
pub(crate) struct SelectorError<'a> {
    pub selector: &'a DeviceSelector,
    pub device: &'a Device,
}

pub(crate) struct Candidate {
    /// The position in the node's list.
    pub device: usize,
    pub share: Option<Amounts>,
}

/// For each device of `node`, why it cannot serve. A selector sees only the devices that have
/// passed those before it.
pub(crate) fn rejections<'a>(
    node: &'a NodeDevices,
    gpus_are_plugins: bool,
    alternative: &'a Alternative,
) -> Result<Vec<Option<Rejection>>, SelectorError<'a>> {
    let mut rejections = vec![None; node.devices.len()];
    let of_class = alternative.class_selectors.iter().map(|each| (each, Rejection::Class));
    let of_request =
        alternative.selectors.iter().enumerate().map(|(at, each)| (each, Rejection::Selector(at)));
    for (selector, if_false) in of_class.chain(of_request) {
        let results = selector.results_for(node);
        for (position, rejection) in rejections.iter_mut().enumerate() {
            match results[position] {
                _ if rejection.is_some() => {}
                Some(true) => {}
                Some(false) => *rejection = Some(if_false),
                None => return Err(SelectorError { selector, device: &node.devices[position] }),
            }
        }
    }
    for (device, rejection) in node.devices.iter().zip(&mut rejections) {
        *rejection = rejection.or_else(|| rejection_of(device, gpus_are_plugins, alternative));
    }
    Ok(rejections)
}

fn rejection_of(
    device: &Device,
    gpus_are_plugins: bool,
    alternative: &Alternative,
) -> Option<Rejection> {
    let is_whole_card = matches!(device.kind, DeviceKind::Gpu { .. }) && !device.is_shareable;
    if alternative.needs_whole_cards && !is_whole_card {
        Some(Rejection::Class)
    } else if !device.can_give(&alternative.capacity) {
        Some(Rejection::Capacity)
    } else if let Some(why) = device.unusable {
        Some(Rejection::Unusable(why))
    } else if gpus_are_plugins && device.kind != DeviceKind::Other && !alternative.has_admin_access
    {
        Some(Rejection::Unusable(Unusable::OfferedByPlugin))
    } else if device.taints.iter().any(|taint| !taint.is_tolerated_by(&alternative.tolerations)) {
        Some(Rejection::Taint)
    } else {
        None
    }
}

/// The devices that could serve, and how many are needed. `None` if the alternative cannot be met
/// on this node, however much is free.
pub(crate) fn candidates(
    node: &NodeDevices,
    rejections: &[Option<Rejection>],
    alternative: &Alternative,
) -> Option<(Vec<Candidate>, usize)> {
    let accepted = rejections.iter().enumerate().filter(|(_, rejection)| rejection.is_none());
    let candidates: Vec<Candidate> = accepted
        .map(|(device, _)| Candidate {
            device,
            share: node.devices[device].share(&alternative.capacity),
        })
        .collect();
    let needed = needed(rejections, alternative);
    let is_unknown = alternative.count == DeviceCount::All && node.unsettled.is_some();
    (candidates.len() >= needed && !is_unknown).then_some((candidates, needed))
}

/// `All` needs every device that it selects, whether or not the device can be given.
pub(crate) fn needed(rejections: &[Option<Rejection>], alternative: &Alternative) -> usize {
    match alternative.count {
        DeviceCount::Exactly(count) => count as usize,
        DeviceCount::All => rejections.iter().filter(|each| is_selected(**each)).count().max(1),
    }
}

fn is_selected(rejection: Option<Rejection>) -> bool {
    rejection.is_none_or(|rejection| rejection > Rejection::Capacity)
}

/// `remote` has the devices that belong to no one node.
pub fn estimate<'a>(
    alternative: &Alternative,
    nodes: impl Iterator<Item = &'a NodeDevices>,
    remote: &NodeDevices,
) -> Estimate {
    let selected = |node: &'_ NodeDevices| -> Vec<usize> {
        let rejections = rejections(node, false, alternative).unwrap_or_default();
        (0..rejections.len()).filter(|position| is_selected(rejections[*position])).collect()
    };
    let mut least = None::<Estimate>;
    for node in nodes.filter(|_| !alternative.has_admin_access) {
        for device in selected(node).into_iter().map(|position| &node.devices[position]) {
            let share = device.share(&alternative.capacity);
            let charge = device.charge(&alternative.class, share.as_ref());
            let least = least.get_or_insert_with(|| Estimate {
                charge: charge.clone(),
                is_whole_card: true,
                matches_local: true,
                matches_remote: false,
            });
            least.is_whole_card &= matches!(device.kind, DeviceKind::Gpu { .. }) && share.is_none();
            let common = least.charge.iter().filter(|(resource, _)| !names::is_model(resource));
            least.charge = common
                .map(|(resource, amount)| (resource, amount.min(charge.get(resource))))
                .filter(|(_, amount)| *amount > 0)
                .collect();
        }
    }
    Estimate { matches_remote: !selected(remote).is_empty(), ..least.unwrap_or_default() }
}

impl NodeDevices {
    /// Fills in [`Self::by_resource`], from each DeviceClass's name and selectors.
    pub fn classify(&mut self, classes: &BTreeMap<String, Vec<DeviceSelector>>) {
        let mut by_resource = BTreeMap::<String, Vec<usize>>::new();
        let usable = self.devices.iter().enumerate().filter(|(_, it)| it.unusable.is_none());
        for (position, device) in usable {
            let selects = |it: &DeviceSelector| it.results_for(self)[position] == Some(true);
            let resources = match &device.kind {
                DeviceKind::Mig { profile } => vec![names::mig_of_profile(profile)],
                DeviceKind::Other => {
                    let matching = classes.iter().filter(|(_, all)| all.iter().all(selects));
                    matching.map(|(class, _)| names::device_of_class(class)).collect()
                }
                _ => Vec::new(),
            };
            for resource in resources {
                by_resource.entry(resource).or_default().push(position);
            }
        }
        self.by_resource = by_resource;
    }

    /// Whether each of `results` is a device that its alternative accepts.
    pub fn suit(&self, results: &[DeviceResult], alternatives: &[&Alternative]) -> bool {
        results.iter().all(|result| {
            let alternative = alternatives.iter().find(|each| each.name == result.request);
            alternative.zip(self.position(&result.device)).is_some_and(|(alternative, at)| {
                alternative.class == result.class
                    && rejections(self, false, alternative).is_ok_and(|all| all[at].is_none())
                    && self.devices[at].share(&alternative.capacity) == result.share
            })
        })
    }
}

impl PodClaims {
    /// The same claims, as they are estimated on `nodes`.
    pub fn estimated_on(&self, nodes: &[&NodeDevices]) -> Self {
        let mut claims = self.clone();
        let specs = claims.claims.iter_mut().map(|claim| Arc::make_mut(&mut claim.spec));
        let extended = claims.extended.iter_mut().map(|extended| &mut extended.request);
        let requests = specs.flat_map(|spec| &mut spec.requests).chain(extended);
        for alternative in requests.flat_map(|request| &mut request.alternatives) {
            alternative.estimate =
                estimate(alternative, nodes.iter().copied(), &NodeDevices::default());
        }
        claims
    }
}
