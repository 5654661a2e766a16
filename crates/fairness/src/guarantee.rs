//! Whether a pod is within its queue's guarantee. Each resource is checked separately.

use berth_model::amounts::Amounts;
use berth_model::names;

use crate::tree::Branch;

/// The resources that a group lacks on the nodes that it wants. An eviction is decided by these
/// alone, so that borrowing an idle resource costs neither queue its guarantee of a scarce one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Shortage(Vec<String>);

impl Shortage {
    /// No resources means a shortage of all, as when a port or anti-affinity is in the way.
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

/// One resource of a pod's charge that the guarantee applies to.
struct ResourceQuota<'a> {
    resource: &'a str,
    requested: i128,
    /// `None` for a device that the guarantee leaves out, all of which is borrowed.
    guaranteed: Option<i128>,
}

impl ResourceQuota<'_> {
    fn allows(&self, used: i128) -> bool {
        self.guaranteed.is_some_and(|guaranteed| used <= guaranteed)
    }
}

impl Branch {
    /// The resources of `charge` that decide whether a pod is within the guarantee:
    ///
    /// - each resource that the guarantee names, but a named GPU model replaces GPUs in general;
    /// - GPUs that the guarantee does not name, which are always borrowed;
    /// - any other unnamed device, also borrowed, unless the pod has a device that is named.
    ///
    /// Other unnamed resources, such as CPU under a guarantee of GPUs alone, are not checked.
    fn quotas<'a>(&'a self, charge: &'a Amounts) -> impl Iterator<Item = ResourceQuota<'a>> {
        let guarantees_any = move |is_of_kind: fn(&str) -> bool| {
            let mut requested = charge.iter();
            requested.any(|(resource, _)| {
                is_of_kind(resource) && self.guarantee.named(resource).is_some()
            })
        };
        charge.iter().filter(|(_, requested)| *requested > 0).filter_map(
            move |(resource, requested)| {
                let guaranteed = self.guarantee.named(resource);
                let applies = match resource {
                    names::GPU => !guarantees_any(names::is_model),
                    _ if guaranteed.is_some() => true,
                    _ if names::is_model(resource) => false,
                    _ => is_device(resource) && !guarantees_any(is_device),
                };
                applies.then_some(ResourceQuota { resource, requested, guaranteed })
            },
        )
    }

    /// The quotas of the resources in `shortage`, or all quotas if `shortage` has none of them.
    fn scarce_quotas<'a>(
        &'a self,
        charge: &'a Amounts,
        shortage: &'a Shortage,
    ) -> impl Iterator<Item = ResourceQuota<'a>> {
        let is_any_scarce = !shortage.0.is_empty()
            && self.quotas(charge).any(|quota| shortage.includes(quota.resource));
        self.quotas(charge).filter(move |quota| !is_any_scarce || shortage.includes(quota.resource))
    }

    /// The usage that counts against the guarantee, with `more` added. What a child does not lend
    /// counts even while idle, or the child's siblings would use the same part of the guarantee.
    pub(crate) fn usage_against_guarantee(&self, resource: &str, more: i128) -> i128 {
        (self.used.get(resource) + more).max(self.used_or_withheld.get(resource))
    }

    /// Whether the guarantee applies to a pod with this charge, whatever the amounts.
    pub(crate) fn covers(&self, charge: &Amounts) -> bool {
        let mut quotas = self.quotas(charge).peekable();
        quotas.peek().is_some() && quotas.all(|quota| quota.guaranteed.is_some())
    }

    /// Whether the branch, with `extra_copies` more of `charge`, is within its guarantee of every
    /// scarce resource.
    pub(crate) fn is_within_guarantee(
        &self,
        charge: &Amounts,
        extra_copies: i128,
        shortage: &Shortage,
    ) -> bool {
        if self.guarantee.is_empty() {
            return false;
        }
        let mut quotas = self.scarce_quotas(charge, shortage).peekable();
        quotas.peek().is_some()
            && quotas.all(|quota| {
                quota.allows(
                    self.usage_against_guarantee(quota.resource, 0)
                        + extra_copies * quota.requested,
                )
            })
    }

    /// Whether one more `charge` could be within the guarantee, depending on what is scarce.
    pub(crate) fn guarantees_part_of(&self, charge: &Amounts) -> bool {
        !self.guarantee.is_empty()
            && self.quotas(charge).any(|quota| {
                quota.allows(self.usage_against_guarantee(quota.resource, quota.requested))
            })
    }

    /// Whether the branch, with `loss` already taken off, still uses its whole guarantee of every
    /// scarce resource.
    pub(crate) fn keeps_guarantee(&self, loss: &Amounts, shortage: &Shortage) -> bool {
        let mut quotas = self.scarce_quotas(loss, shortage);
        quotas.all(|quota| {
            self.usage_against_guarantee(quota.resource, 0) >= quota.guaranteed.unwrap_or(0)
        })
    }

    /// With `more` in use, the GPUs that no guarantee of a model accounts for.
    pub(crate) fn gpus_beyond_models(&self, more: &Amounts) -> i128 {
        let used = |resource: &str| self.used.get(resource) + more.get(resource);
        let models = self.guarantee.iter().filter(|(resource, _)| names::is_model(resource));
        used(names::GPU)
            - models.map(|(model, guaranteed)| used(model).min(guaranteed)).sum::<i128>()
    }
}
