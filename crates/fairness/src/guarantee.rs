//! What a queue's guarantee says of one pod. Each resource is judged by itself.

use berth_model::amounts::Amounts;
use berth_model::names;

use crate::tree::Branch;

/// The resources that a group lacks where it wants to run. An eviction is judged by these alone, so
/// that borrowing an idle resource costs neither queue its guarantee of a scarce one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Shortage(Vec<String>);

impl Shortage {
    /// With no resources it is a shortage of all, as when a port or a neighbour is in the way.
    pub fn of<'a>(resources: impl IntoIterator<Item = &'a str>) -> Self {
        Self(resources.into_iter().map(|resource| without_model(resource).to_owned()).collect())
    }

    fn includes(&self, resource: &str) -> bool {
        self.0.iter().any(|short| short == without_model(resource))
    }
}

fn without_model(resource: &str) -> &str {
    if names::is_model(resource) { names::GPU } else { resource }
}

fn is_device(resource: &str) -> bool {
    resource.contains('/')
}

/// One resource of a pod's charge that the guarantee judges.
struct Quota<'a> {
    resource: &'a str,
    asked: i128,
    /// `None` for a device that the guarantee leaves out, all of which is borrowed.
    guaranteed: Option<i128>,
}

impl Quota<'_> {
    fn allows(&self, used: i128) -> bool {
        self.guaranteed.is_some_and(|guaranteed| used <= guaranteed)
    }
}

impl Branch {
    /// A GPU model's own guarantee decides in place of that of all GPUs. What the guarantee does not
    /// name goes along with what it does, but a GPU never does, and another device only with a device.
    fn quotas<'a>(&'a self, charge: &'a Amounts) -> impl Iterator<Item = Quota<'a>> {
        let guarantees_any = move |is_of_kind: fn(&str) -> bool| {
            let mut asked = charge.iter();
            asked.any(|(resource, _)| {
                is_of_kind(resource) && self.guarantee.named(resource).is_some()
            })
        };
        charge.iter().filter(|(_, asked)| *asked > 0).filter_map(move |(resource, asked)| {
            let guaranteed = self.guarantee.named(resource);
            let is_judged = match resource {
                names::GPU => !guarantees_any(names::is_model),
                _ if guaranteed.is_some() => true,
                _ if names::is_model(resource) => false,
                _ => is_device(resource) && !guarantees_any(is_device),
            };
            is_judged.then_some(Quota { resource, asked, guaranteed })
        })
    }

    /// Those in `shortage`, or all if none of them is.
    fn scarce_quotas<'a>(
        &'a self,
        charge: &'a Amounts,
        shortage: &'a Shortage,
    ) -> impl Iterator<Item = Quota<'a>> {
        let is_any_scarce = !shortage.0.is_empty()
            && self.quotas(charge).any(|quota| shortage.includes(quota.resource));
        self.quotas(charge).filter(move |quota| !is_any_scarce || shortage.includes(quota.resource))
    }

    /// With `more` in use, the least of its guarantee that is spoken for. What a child does not lend
    /// counts even while idle, or its siblings would shelter under the same part of the guarantee.
    pub(crate) fn spoken_for(&self, resource: &str, more: i128) -> i128 {
        (self.used.get(resource) + more).max(self.unavailable.get(resource))
    }

    /// Whether a pod that is charged this runs under the guarantee, for as far as that reaches.
    pub(crate) fn covers(&self, charge: &Amounts) -> bool {
        let mut quotas = self.quotas(charge).peekable();
        quotas.peek().is_some() && quotas.all(|quota| quota.guaranteed.is_some())
    }

    /// Whether `times` more of `charge` leaves it within its guarantee of all that is scarce.
    pub(crate) fn guarantees(&self, charge: &Amounts, times: i128, shortage: &Shortage) -> bool {
        if self.guarantee.is_empty() {
            return false;
        }
        let mut quotas = self.scarce_quotas(charge, shortage).peekable();
        quotas.peek().is_some()
            && quotas
                .all(|quota| quota.allows(self.spoken_for(quota.resource, 0) + times * quota.asked))
    }

    /// Whether one more `charge` could be within its guarantee, depending on what is scarce.
    pub(crate) fn guarantees_part_of(&self, charge: &Amounts) -> bool {
        !self.guarantee.is_empty()
            && self
                .quotas(charge)
                .any(|quota| quota.allows(self.spoken_for(quota.resource, quota.asked)))
    }

    /// Whether, having lost `loss`, it still uses all that it is guaranteed of what is scarce.
    pub(crate) fn keeps_guarantee(&self, loss: &Amounts, shortage: &Shortage) -> bool {
        let mut quotas = self.scarce_quotas(loss, shortage);
        quotas.all(|quota| self.spoken_for(quota.resource, 0) >= quota.guaranteed.unwrap_or(0))
    }

    /// With `more` in use, the GPUs that no guarantee of a model accounts for.
    pub(crate) fn gpus_beyond_models(&self, more: &Amounts) -> i128 {
        let used = |resource: &str| self.used.get(resource) + more.get(resource);
        let models = self.guarantee.iter().filter(|(resource, _)| names::is_model(resource));
        used(names::GPU)
            - models.map(|(model, guaranteed)| used(model).min(guaranteed)).sum::<i128>()
    }
}
