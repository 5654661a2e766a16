//! Says which request, selector or constraint keeps a pod's claims from one node.

use super::place::{CannotJoin, ClaimsOnNode};
use crate::dra::candidates::{Rejection, SelectorError, needed, rejections};
use crate::dra::search::{Failure, Headroom, STEPS_MAX, Wanted};
use crate::dra::{Alternative, ConstraintKind, DeviceCount, PodClaims, Unusable, format_quantity};
use crate::limits;
use crate::reason::counted;
use crate::usage::NodeUsage;

/// Nodes with the same `text` are counted together.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeviceObstacle {
    /// Follows a count of nodes.
    pub text: String,
    /// What is needed, and what the node has of it in millionths.
    pub shortage: Option<(String, i128)>,
    /// For a selector that fails: the device, and the error.
    pub error: Option<String>,
}

impl DeviceObstacle {
    pub fn new(text: String) -> Self {
        Self { text, ..Self::default() }
    }

    fn too_few(text: String, needed: usize, what: &str, found: usize) -> Self {
        let shortage = (format!("needs {needed}, most {what}"), found as i128 * 1_000_000);
        Self { shortage: Some(shortage), ..Self::new(text) }
    }

    /// Keeps the most that any of the nodes has.
    pub fn merge(&mut self, other: Self) {
        if let Some(((_, most), (_, found))) = self.shortage.as_mut().zip(other.shortage) {
            *most = found.max(*most);
        }
    }
}

impl std::fmt::Display for DeviceObstacle {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.text)?;
        if let Some((needs, most)) = &self.shortage {
            write!(f, " ({needs} {})", format_quantity(*most))?;
        }
        self.error.iter().try_for_each(|error| write!(f, " ({error})"))
    }
}

/// `None` if the node has devices for all the claims.
pub fn device_obstacle(usage: &NodeUsage, claims: &PodClaims) -> Option<DeviceObstacle> {
    let on_node = match ClaimsOnNode::new(usage, claims) {
        Ok(on_node) => on_node,
        Err(CannotJoin::Full) => {
            let text = format!("where a shared claim has its {} pods", limits::PODS_PER_CLAIM);
            return Some(DeviceObstacle::new(text));
        }
        Err(CannotJoin::DevicesAreTaken) => {
            let text = "where the devices of a shared claim are to go to another pod";
            return Some(DeviceObstacle::new(text.to_owned()));
        }
    };
    let usage = &*on_node.usage;
    let wanted = on_node.wanted();
    let failure = usage.search(&wanted, Headroom::new()).err()?;

    let mut requests = Vec::new();
    for claim in &on_node.unallocated {
        for request in &claim.spec.requests {
            let subject =
                |each: &Alternative| format!("request {} of claim {}", each.name, claim.name);
            requests.push(Vec::from_iter(request.alternatives.iter().map(|it| (it, subject(it)))));
        }
    }
    for extended in &on_node.extended {
        let subject = format!("{} of container {}", extended.resource, extended.container);
        requests.push(vec![(&extended.request.alternatives[0], subject)]);
    }
    let mut unmet = Vec::new();
    for alternatives in requests {
        let each = alternatives.iter().map(|(it, subject)| obstacle_to(usage, it, subject));
        let mut obstacles: Vec<Option<DeviceObstacle>> = each.collect();
        if let Some(error) = obstacles.iter().flatten().find(|each| each.error.is_some()) {
            return Some(error.clone());
        }
        // The last alternative is the least that would do.
        if obstacles.iter().all(Option::is_some) {
            unmet.extend(obstacles.pop().flatten());
        }
    }
    let of_search = || DeviceObstacle::new(why_not_together(usage, &on_node, &wanted, failure));
    Some(unmet.into_iter().next().unwrap_or_else(of_search))
}

/// For claims whose requests could each be met alone.
fn why_not_together(
    usage: &NodeUsage,
    on_node: &ClaimsOnNode,
    wanted: &[Wanted],
    failure: Failure,
) -> String {
    if failure == Failure::GaveUp {
        return format!("where the search for devices gave up after {STEPS_MAX} steps");
    }
    for (claim, wanted) in on_node.unallocated.iter().zip(wanted) {
        let fits_with = |count: usize| {
            let constraints = &wanted.constraints[..count];
            usage.search(&[Wanted { constraints, ..wanted.clone() }], Headroom::new()).is_ok()
        };
        let counts = Vec::from_iter(0..=wanted.constraints.len());
        let Some(&count) = counts.get(counts.partition_point(|count| fits_with(*count))) else {
            continue;
        };
        let Some(constraint) = wanted.constraints[..count].last() else {
            return format!("without free devices for all of claim {} at once", claim.name);
        };
        let field = match constraint.kind {
            ConstraintKind::Match => "matchAttribute",
            ConstraintKind::Distinct => "distinctAttribute",
        };
        return format!(
            "where no choice of free devices meets {field} {} of claim {}",
            constraint.attribute, claim.name
        );
    }
    "without free devices for all of its claims at once".to_owned()
}

/// The first test after which too few devices are left for the alternative alone.
fn obstacle_to(
    usage: &NodeUsage,
    alternative: &Alternative,
    subject: &str,
) -> Option<DeviceObstacle> {
    let node = usage.devices_or_none();
    let rejections = match rejections(node, usage.gpus_are_plugins(), alternative) {
        Ok(rejections) => rejections,
        Err(SelectorError { selector, device }) => {
            let error = selector.evaluate(device).err().unwrap_or_default();
            return Some(DeviceObstacle {
                error: Some(format!("on device {}: {error}", device.id)),
                ..DeviceObstacle::new(format!("where selector {selector} for {subject} fails"))
            });
        }
    };
    if let Some(why) = node.unsettled.filter(|_| alternative.count == DeviceCount::All) {
        let text = format!("where {subject} needs all devices, and some {}", describe(why));
        return Some(DeviceObstacle::new(text));
    }
    let needed = needed(&rejections, alternative);
    if needed > limits::DEVICES_PER_CLAIM {
        let most = limits::DEVICES_PER_CLAIM;
        let text = format!("where {subject} needs {needed} devices, and a claim holds {most}");
        return Some(DeviceObstacle::new(text));
    }
    let left_after = |test: Rejection| {
        rejections.iter().filter(|each| each.is_none_or(|rejection| rejection > test)).count()
    };
    let mut tests: Vec<Rejection> = rejections.iter().flatten().copied().collect();
    tests.push(Rejection::Class);
    tests.sort_unstable();
    let Some(test) = tests.into_iter().find(|test| left_after(*test) < needed) else {
        return shortage_of_free(usage, alternative, subject, &rejections, needed);
    };
    let (text, what) = match test {
        Rejection::Class => {
            let remote = match alternative.estimate.matches_remote {
                true => ", not counting those of no one node, which Berth does not allocate",
                false => "",
            };
            let class = &alternative.class;
            (format!("with too few devices of class {class} for {subject}{remote}"), "present")
        }
        Rejection::Selector(position) => {
            let selector = &alternative.selectors[position];
            (format!("with too few devices for selector {selector} of {subject}"), "matching")
        }
        Rejection::Capacity => {
            let asked = alternative.capacity.iter();
            let asked =
                asked.map(|(name, amount)| format!("{} of {name}", format_quantity(*amount)));
            let asked = Vec::from_iter(asked).join(" and ");
            (format!("with too few devices that can give {asked} to {subject}"), "able")
        }
        Rejection::Unusable(why) => {
            (format!("whose devices for {subject} {}", describe(why)), "usable")
        }
        Rejection::Taint => {
            let tainted = node.devices.iter().zip(&rejections).filter(|(_, it)| **it == Some(test));
            let mut taints = tainted.flat_map(|(device, _)| &device.taints);
            let taint = taints.find(|taint| !taint.is_tolerated_by(&alternative.tolerations))?;
            (format!("whose devices for {subject} have the untolerated taint {taint}"), "usable")
        }
    };
    Some(DeviceObstacle::too_few(text, needed, what, left_after(test)))
}

fn shortage_of_free(
    usage: &NodeUsage,
    alternative: &Alternative,
    subject: &str,
    rejections: &[Option<Rejection>],
    needed: usize,
) -> Option<DeviceObstacle> {
    let availability = usage.availability();
    let devices = &availability.node.devices;
    let share_of = |position: usize| devices[position].share(&alternative.capacity);
    let accepted = (0..devices.len()).filter(|position| rejections[*position].is_none());
    let (free, taken): (Vec<usize>, Vec<usize>) =
        accepted.partition(|at| availability.is_free(*at, share_of(*at).as_ref()));
    if alternative.has_admin_access || free.len() >= needed {
        return None;
    }
    let lacking_capacity = taken.into_iter().filter_map(|position| {
        let share = share_of(position)?;
        devices[position].capacity.iter().find_map(|(name, all)| {
            let left = all.value - availability.usage[position].consumed.get(name);
            (share.get(name) > left).then(|| (left.max(0), name, share.get(name)))
        })
    });
    Some(match lacking_capacity.max() {
        Some((left, name, asked)) => {
            let each =
                format!("{} of {name} on {}", format_quantity(asked), counted(needed, "device"));
            DeviceObstacle {
                shortage: Some((format!("needs {each}, most free"), left)),
                ..DeviceObstacle::new(format!("with too little free capacity for {subject}"))
            }
        }
        None => {
            let text = format!("with too few free devices for {subject}");
            DeviceObstacle::too_few(text, needed, "free", free.len())
        }
    })
}

fn describe(why: Unusable) -> &'static str {
    match why {
        Unusable::IncompletePool => "are in a pool that lacks some of its slices",
        Unusable::InvalidPool => "are in a pool that repeats a device or lacks a counter",
        Unusable::BindingConditions => "have bindingConditions, which Berth does not support",
        Unusable::CountersSpanNodes => {
            "share counters with other nodes, which Berth does not support"
        }
        Unusable::OfferedByPlugin => "are GPUs that a device plugin gives out too",
    }
}
