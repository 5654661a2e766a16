//! Places a pod that has claims on one node, and checks such a placement again at its commit.

use std::borrow::Cow;
use std::sync::{Arc, LazyLock};

use crate::amounts::{Amounts, MICROS_PER_GPU};
use crate::cards::CardCharge;
use crate::dra::availability::Availability;
use crate::dra::search::{Failure, Found, Headroom, Wanted, search};
use crate::dra::{
    ClaimAllocation, DeviceKind, DeviceResult, ExtendedRequest, NodeDevices, PodClaim, PodClaims,
};
use crate::node::NodeId;
use crate::placement::{Grant, Placement};
use crate::shape::Shape;
use crate::usage::{NodeUsage, QueueUsage};
use crate::{limits, names};

static NO_DEVICES: LazyLock<NodeDevices> = LazyLock::new(NodeDevices::default);

pub struct DeviceFit {
    pub placement: Placement,
    pub rank: DeviceRank,
}

/// How good a choice of devices is. The lowest wins, ahead of any packing cost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DeviceRank {
    fallbacks: usize,
    loss: i128,
    /// The packing policy sees only cards, so other devices are packed by best fit.
    spare: usize,
}

/// What a pod's claims come to on one node.
pub(super) struct ClaimsOnNode<'a> {
    /// The node, with the devices of `existing` booked.
    pub usage: Cow<'a, NodeUsage>,
    /// The shared claims that have their devices already.
    existing: Vec<ClaimAllocation>,
    pub unallocated: Vec<&'a PodClaim>,
    /// The extended resources that the node does not offer itself.
    pub extended: Vec<&'a ExtendedRequest>,
}

/// Why a pod cannot join a shared claim.
pub(super) enum CannotJoin {
    Full,
    DevicesAreTaken,
}

impl<'a> ClaimsOnNode<'a> {
    pub fn new(usage: &'a NodeUsage, claims: &'a PodClaims) -> Result<Self, CannotJoin> {
        let extended = claims.extended.iter().filter(|each| !usage.offers(&each.resource));
        let mut on_node = Self {
            usage: Cow::Borrowed(usage),
            existing: Vec::new(),
            unallocated: Vec::new(),
            extended: extended.collect(),
        };
        for claim in &claims.claims {
            let booking = claim.shared.and_then(|uid| usage.bookings.as_ref()?.shared(uid));
            let Some(results) = claim.allocated.as_ref().or(booking.map(|it| &it.results)) else {
                on_node.unallocated.push(claim);
                continue;
            };
            let existing = ClaimAllocation { results: results.clone(), ..claim.unfilled() };
            match booking {
                Some(booking) if booking.users >= limits::PODS_PER_CLAIM as i64 => {
                    return Err(CannotJoin::Full);
                }
                Some(booking) if booking.is_closed => return Err(CannotJoin::DevicesAreTaken),
                Some(_) => {}
                None => {
                    let node = usage.devices_or_none();
                    let local = node.local_part(&existing);
                    if !node.have_room_for([&local], on_node.usage.bookings.as_deref()) {
                        return Err(CannotJoin::DevicesAreTaken);
                    }
                    on_node.usage.to_mut().book([&local], 1);
                }
            }
            on_node.existing.push(existing);
        }
        Ok(on_node)
    }

    /// The extended resources make up the last claim.
    pub fn wanted(&self) -> Vec<Wanted<'a>> {
        let claims = self.unallocated.iter().map(|claim| Wanted {
            requests: claim.spec.requests.iter().collect(),
            constraints: &claim.spec.constraints,
        });
        let requests = self.extended.iter().map(|extended| &extended.request).collect();
        claims.chain([Wanted { requests, constraints: &[] }]).collect()
    }
}

impl PodClaim {
    fn unfilled(&self) -> ClaimAllocation {
        ClaimAllocation {
            name: self.name.clone(),
            shared: self.shared,
            chosen_for: self.allocated.is_none().then(|| self.spec.digest()),
            ..ClaimAllocation::default()
        }
    }
}

impl Shape {
    /// The pod without its claims, and without the resources that claims stand for.
    pub fn without_claims<'a>(&self, replaced: impl Iterator<Item = &'a str>) -> Self {
        let mut shape = Self { claims: None, ..self.clone() };
        for resource in replaced {
            if resource == names::GPU {
                shape.cards.clear();
            } else {
                Arc::make_mut(&mut shape.resources).take(resource);
            }
        }
        shape
    }
}

/// Places the pod on the devices that cost later requests least, within what `quota` has left.
pub fn place_with_claims(
    node: NodeId,
    usage: &NodeUsage,
    shape: &Shape,
    quota: Option<&QueueUsage>,
) -> Option<DeviceFit> {
    let on_node = ClaimsOnNode::new(usage, shape.claims.as_deref()?).ok()?;
    let mut replaces: Vec<String> =
        on_node.extended.iter().map(|extended| extended.resource.clone()).collect();
    replaces.sort();
    replaces.dedup();
    let rest = shape.without_claims(replaces.iter().map(String::as_str));
    let placement = Placement::on(node, usage, &rest)?;
    let placement = Placement { resources: shape.resources.clone(), ..placement };

    let left = quota.map(|quota| {
        let mut left = quota.clone();
        left.add(&placement);
        // Such a resource is charged as its devices are picked.
        replaces.iter().for_each(|each| left.used.add(each, -shape.resources.get(each)));
        let limited = left.limit.iter().map(|(resource, _)| resource);
        limited.filter_map(|it| Some((it.to_owned(), left.headroom(it)?))).collect()
    });
    let Found { mut results, fallbacks, loss, spare } =
        on_node.usage.search(&on_node.wanted(), left.unwrap_or_default()).ok()?;
    let of_extended = results.pop().filter(|results| !results.is_empty());
    let of_extended =
        of_extended.map(|results| ClaimAllocation { results, replaces, ..Default::default() });
    let new = on_node.unallocated.iter().zip(results);
    let new = new.map(|(claim, results)| ClaimAllocation { results, ..claim.unfilled() });
    let claims = new.chain(of_extended).chain(on_node.existing).collect();

    let placement = placement.with_claims(usage, claims);
    let spare = if placement.cards.is_empty() { spare } else { 0 };
    quota
        .is_none_or(|quota| quota.exceeded(&placement.charge()).is_none())
        .then_some(DeviceFit { placement, rank: DeviceRank { fallbacks, loss, spare } })
}

impl Placement {
    /// Like [`Self::on`], but claims get only devices that `quota` has left.
    pub fn within(
        node: NodeId,
        usage: &NodeUsage,
        shape: &Shape,
        quota: &QueueUsage,
    ) -> Option<Self> {
        if shape.claims.is_none() || quota.limit.is_empty() {
            return Self::on(node, usage, shape);
        }
        Some(place_with_claims(node, usage, shape, Some(quota))?.placement)
    }

    /// Adds claims whose devices are known, and works out what each is charged.
    pub(crate) fn with_claims(
        mut self,
        usage: &NodeUsage,
        mut claims: Vec<ClaimAllocation>,
    ) -> Self {
        for claim in &mut claims {
            claim.charge = usage.charge_of(claim);
            claim.cards = usage.cards_of(claim);
            let booking = usage.bookings.as_ref().and_then(|all| all.booking_of(claim));
            claim.is_charged = booking.is_none_or(|booking| booking.charged == 0);
        }
        claims.sort_by(|a, b| a.name.cmp(&b.name));
        for claim in claims.iter().filter(|claim| claim.is_charged) {
            self.count_gpus_of(claim);
        }
        let grants = claims
            .iter()
            .flat_map(|claim| claim.results.iter().map(|result| usage.grant_of(claim, result)));
        self.grants = self.grants.iter().cloned().chain(grants).collect();
        self.claims = claims;
        self
    }

    /// Makes the pod the one that is charged for its claim at `position`.
    pub fn take_over_charge(&mut self, position: usize) {
        self.claims[position].is_charged = true;
        self.count_gpus_of(&self.claims[position].clone());
    }

    fn count_gpus_of(&mut self, claim: &ClaimAllocation) {
        self.gpu_micros += claim.charge.get(names::GPU);
        self.cards.extend(&claim.cards);
        let mut resources = claim.charge.iter().map(|(resource, _)| resource);
        if self.model.is_empty()
            && let Some(model) = resources.find_map(|it| it.strip_prefix(names::GPU_MODEL_PREFIX))
        {
            self.model = model.into();
        }
    }
}

impl NodeUsage {
    pub(super) fn devices_or_none(&self) -> &NodeDevices {
        self.devices.as_deref().unwrap_or(&NO_DEVICES)
    }

    pub(super) fn availability(&self) -> Availability<'_> {
        Availability::new(self.devices_or_none(), self.bookings.as_deref())
    }

    pub(super) fn search(&self, claims: &[Wanted], headroom: Headroom) -> Result<Found, Failure> {
        search(self.availability(), self.gpus_are_plugins(), claims, headroom)
    }

    fn charge_of(&self, claim: &ClaimAllocation) -> Amounts {
        let mut charge = Amounts::default();
        for result in &claim.results {
            charge.add_all(&self.charge_of_result(result), 1);
        }
        // The pod's resources have these already.
        for resource in claim.replaces.iter().filter(|resource| *resource != names::GPU) {
            charge.take(resource);
        }
        charge
    }

    fn charge_of_result(&self, result: &DeviceResult) -> Amounts {
        let node = self.devices_or_none();
        let id = &result.device;
        match node.position(id) {
            _ if result.has_admin_access => Amounts::default(),
            Some(at) => node.devices[at].charge(&result.class, result.share.as_ref()),
            // A running pod's GPU counts even while its driver publishes no slice.
            None if id.driver() == names::NVIDIA_DRIVER && !id.name().contains("mig") => {
                Amounts::from_iter([(names::GPU, MICROS_PER_GPU)])
            }
            None => Amounts::from_iter([(names::device_of_class(&result.class), 1)]),
        }
    }

    fn grant_of(&self, claim: &ClaimAllocation, result: &DeviceResult) -> Grant {
        let charge = self.charge_of_result(result);
        let resource = charge.iter().map(|(name, _)| name).find(|name| !names::is_model(name));
        let micros = charge.named(names::GPU).unwrap_or(MICROS_PER_GPU);
        let card = self.cards.iter().find(|card| card.id == result.device.0);
        let card_mib = card.map_or(0, |card| i128::from(card.memory_mib));
        Grant {
            container: String::new(),
            resource: resource.map_or_else(|| names::device_of_class(&result.class), str::to_owned),
            id: result.device.to_string(),
            milli: (micros / 1000) as u32,
            memory_mib: (card_mib * micros / MICROS_PER_GPU) as u32,
            claim: Some(format!("{}/{}", claim.name, result.request)),
        }
    }

    /// The part of each card that the claim's GPUs, shares and partitions take.
    fn cards_of(&self, claim: &ClaimAllocation) -> Vec<CardCharge> {
        let node = self.devices_or_none();
        let results = claim.results.iter().filter(|result| !result.has_admin_access);
        let charges = results.filter_map(|result| {
            let position = node.position(&result.device)?;
            let device = &node.devices[position];
            let card = match device.kind {
                DeviceKind::Gpu { .. } => position,
                _ => {
                    let set = Some(node.counter_set_of(device)?);
                    let mut all = node.devices.iter();
                    all.position(|gpu| gpu.is_card() && node.counter_set_of(gpu) == set)?
                }
            };
            let slot = self.cards.iter().position(|each| each.id == node.devices[card].id.0)?;
            let mut alone = Availability::new(node, None);
            alone.take(position, result.share.as_ref(), 1);
            let used = alone.card_usage(card);
            Some(CardCharge {
                slot: slot as u32,
                milli: used.milli as u32,
                memory_mib: used.memory_mib as u32,
                whole: used.whole > 0,
                is_claimed: true,
            })
        });
        charges.collect()
    }

    /// Whether the claims' devices are free, and each shared claim would be charged just once.
    pub(crate) fn admits_claims(&self, claims: &[ClaimAllocation]) -> bool {
        let bookings = self.bookings.as_deref();
        let node = self.devices_or_none();
        let mut to_book = Vec::new();
        for claim in claims {
            match bookings.and_then(|bookings| bookings.booking_of(claim)) {
                Some(booking) if booking.is_closed => return false,
                Some(booking) if claim.is_charged == (booking.charged == 0) => {}
                Some(_) => return false,
                None if !claim.is_charged => return false,
                None if claim.shared.is_some() && claim.chosen_for.is_none() => {
                    to_book.push(Cow::Owned(node.local_part(claim)));
                }
                None if claim.shared.is_some_and(|uid| self.has_shared_claim(uid)) => return false,
                None => to_book.push(Cow::Borrowed(claim)),
            }
        }
        to_book.is_empty() || node.have_room_for(to_book.iter().map(Cow::as_ref), bookings)
    }
}
