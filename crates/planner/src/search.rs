//! A bounded backtracking search for a gang that the policy's choices did not fit.
//!
//! The search works on copies of the nodes' capacity, so a failure leaves nothing behind. The stack
//! is explicit because a gang can have thousands of members.

use std::ops::ControlFlow;
use std::sync::Arc;

use berth_model::card_fit::{CardFit, each_fit};
use berth_model::constraints::Preference;
use berth_model::placement::Placement;
use berth_model::usage::QueueUsage;
use berth_model::{HashMap, HashSet, names};

use crate::capacity::{Demand, FreeCapacity};
use crate::cluster::Cluster;
use crate::profiles::EligibleNodes;
use crate::request::{Placements, Request, ShapeGroup, least_total};

/// Nodes looked at: some tens of milliseconds, and enough to decide any gang of a few pods.
const STEPS: usize = 300_000;
const STEPS_PER_MEMBER: usize = 100;
/// Shapes times nodes, above which even setting up would take too long.
const SIZE_MAX: usize = 20_000_000;

/// A node that some member could use.
struct Bin {
    node: usize,
    /// Equal for bins that the same members accept.
    eligibility: usize,
    free: FreeCapacity,
    model: Arc<str>,
}

/// Members of one shape, with the bins that fit them, best first.
struct SearchGroup<'a> {
    shape_group: &'a ShapeGroup<'a>,
    demand: Demand,
    bins: Vec<usize>,
    /// Members of the groups after this one.
    later_members: usize,
}

/// The decision about one member.
#[derive(Default)]
struct Frame {
    group: usize,
    /// Which of the group's members.
    nth: usize,
    /// The next of the group's bins to try. A group's members take bins in order, never going back.
    cursor: usize,
    untried_fits: Vec<CardFit>,
    /// Bins in a state that has been tried need not be tried again.
    tried: HashSet<(usize, FreeCapacity)>,
    taken: Option<Taken>,
    /// This member and the rest of its group have been left out.
    is_skipped: bool,
}

struct Taken {
    bin: usize,
    free_before: FreeCapacity,
    fit: CardFit,
    gpu_micros: i128,
}

pub fn search(
    cluster: &mut Cluster,
    groups: &[ShapeGroup],
    request: Request,
) -> Option<Placements> {
    if groups.len() * cluster.nodes.len() > SIZE_MAX {
        return None;
    }
    let eligible_sets: Vec<EligibleNodes> =
        groups.iter().map(|group| cluster.eligible(&group.shape.constraints)).collect();
    let mut bins = gather_bins(cluster, &eligible_sets, request.min_members);
    let search_groups = order_groups(cluster, groups, &eligible_sets, &bins);
    if !has_enough_in_total(&bins, &search_groups, request) {
        return None;
    }
    let steps = STEPS + STEPS_PER_MEMBER * request.min_members;
    let frames =
        Search { groups: &search_groups, bins: &mut bins, quota: request.quota.clone(), steps }
            .run(request.min_members)?;
    let placed = frames.into_iter().filter_map(|frame| {
        let group = search_groups[frame.group].shape_group;
        let taken = frame.taken?;
        let node = &cluster.nodes[bins[taken.bin].node];
        Some((
            group.members[frame.nth],
            Placement::new(node.id, &node.usage, group.shape, &taken.fit),
        ))
    });
    Some(placed.collect())
}

/// Keeps no more of each set of interchangeable nodes than the gang could use.
fn gather_bins(
    cluster: &mut Cluster,
    eligible_sets: &[EligibleNodes],
    min_members: usize,
) -> Vec<Bin> {
    let listed = eligible_sets.iter().filter_map(|eligible| match eligible {
        EligibleNodes::Listed(listed) => Some(listed.nodes.iter().map(|(node, _)| *node)),
        EligibleNodes::Column(_) => None,
    });
    let listed: HashSet<usize> = listed.flatten().collect();
    let mut counts: HashMap<(usize, usize), usize> = HashMap::default();
    let mut bins = Vec::new();
    for node in 0..cluster.nodes.len() {
        let eligibility = if listed.contains(&node) {
            cluster.profiles.count() + node
        } else {
            cluster.profiles.of_node(node) as usize
        };
        let count = counts.entry((eligibility, cluster.class_of(node))).or_default();
        *count += 1;
        if *count <= min_members {
            bins.push(Bin {
                node,
                eligibility,
                model: cluster.nodes[node].usage.model.clone(),
                free: FreeCapacity::of(&cluster.nodes[node].usage, &mut cluster.resources),
            });
        }
    }
    bins
}

/// Field order is the order in which a group tries its bins.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct BinRank {
    preference: Preference,
    copies: u64,
    gpu_milli: i128,
    cpu: i64,
    number: usize,
}

/// The shapes with the fewest places go first.
fn order_groups<'a>(
    cluster: &Cluster,
    groups: &'a [ShapeGroup],
    eligible_sets: &[EligibleNodes],
    bins: &[Bin],
) -> Vec<SearchGroup<'a>> {
    let mut search_groups = Vec::new();
    for (group, eligible) in groups.iter().zip(eligible_sets) {
        let demand = Demand::of(group.shape, &cluster.resources);
        let fitting = bins.iter().enumerate().filter_map(|(number, bin)| {
            let preference = cluster.profiles.preference(eligible, bin.node)?;
            let copies = bin.free.copies_at_most(&demand).min(u32::MAX.into());
            (copies > 0).then_some(BinRank {
                preference,
                copies,
                gpu_milli: free_gpu_milli(&bin.free),
                cpu: bin.free.cpu,
                number,
            })
        });
        let mut fitting: Vec<_> = fitting.collect();
        fitting.sort_unstable();
        let places: u64 = fitting.iter().map(|rank| rank.copies).sum();
        let bins = fitting.into_iter().map(|rank| rank.number).collect();
        search_groups
            .push((places, SearchGroup { shape_group: group, demand, bins, later_members: 0 }));
    }
    search_groups.sort_by_key(|(places, _)| *places);
    let mut search_groups: Vec<SearchGroup> =
        search_groups.into_iter().map(|(_, group)| group).collect();
    let mut later = 0;
    for group in search_groups.iter_mut().rev() {
        group.later_members = later;
        later += group.shape_group.members.len();
    }
    search_groups
}

fn free_gpu_milli(free: &FreeCapacity) -> i128 {
    free.cards.iter().map(|card| i128::from(card.free.milli)).sum()
}

/// Spares the search the cases that are slowest to rule out.
fn has_enough_in_total(bins: &[Bin], search_groups: &[SearchGroup], request: Request) -> bool {
    let used: HashSet<usize> =
        search_groups.iter().flat_map(|group| &group.bins).copied().collect();
    let total_free = |amount: fn(&FreeCapacity) -> i128| {
        used.iter().map(|&bin| amount(&bins[bin].free)).sum::<i128>()
    };
    let members = || request.members.iter();
    let requested = |resource| {
        least_total(members().map(|shape| shape.resources.get(resource)), request.min_members)
    };
    least_total(members().map(|shape| shape.gpu_milli()), request.min_members)
        <= total_free(free_gpu_milli)
        && requested(names::CPU) <= total_free(|free| free.cpu.into())
        && requested(names::MEMORY) <= total_free(|free| free.memory.into())
}

struct Search<'a> {
    groups: &'a [SearchGroup<'a>],
    bins: &'a mut [Bin],
    quota: QueueUsage,
    steps: usize,
}

impl Search<'_> {
    fn run(mut self, min_members: usize) -> Option<Vec<Frame>> {
        let mut frames = vec![Frame::default()];
        let mut placed = 0;
        while self.steps > 0 {
            let frame = frames.last_mut()?;
            placed -= usize::from(self.undo(frame));
            let group = &self.groups[frame.group];
            let left_in_group = group.shape_group.members.len() - frame.nth;
            let next_group = Frame { group: frame.group + 1, ..Frame::default() };

            if placed + left_in_group + group.later_members >= min_members && self.advance(frame) {
                placed += 1;
                if placed == min_members {
                    return Some(frames);
                }
                if left_in_group > 1 {
                    let next_member = Frame {
                        group: frame.group,
                        nth: frame.nth + 1,
                        cursor: frame.cursor - 1,
                        ..Frame::default()
                    };
                    frames.push(next_member);
                } else {
                    frames.push(next_group);
                }
            } else if !frame.is_skipped && placed + group.later_members >= min_members {
                frame.is_skipped = true;
                frames.push(next_group);
            } else {
                frames.pop();
            }
        }
        None
    }

    /// Puts the frame's member in its next untried place, if there is one.
    fn advance(&mut self, frame: &mut Frame) -> bool {
        let group = &self.groups[frame.group];
        loop {
            self.steps = self.steps.saturating_sub(1);
            if let Some(fit) = frame.untried_fits.pop() {
                let bin = group.bins[frame.cursor - 1];
                let Bin { free, model, .. } = &mut self.bins[bin];
                let gpu_micros =
                    fit.quota_micros(&group.demand.cards, |slot| free.cards[slot].card_mib);
                if self.quota.exceeded(&group.shape_group.shape.resources).is_none()
                    && self.quota.gpu_headroom(model).is_none_or(|headroom| gpu_micros <= headroom)
                {
                    let free_before = std::mem::replace(free, free.after(&group.demand, &fit));
                    self.charge(frame.group, bin, gpu_micros, 1);
                    frame.taken = Some(Taken { bin, free_before, fit, gpu_micros });
                    return true;
                }
                continue;
            }
            let Some(&bin) = group.bins.get(frame.cursor) else { return false };
            frame.cursor += 1;
            let Bin { eligibility, free, .. } = &self.bins[bin];
            if free.copies_at_most(&group.demand) > 0
                && frame.tried.insert((*eligibility, free.clone().canonical()))
            {
                each_fit(&group.demand.cards, &free.cards, &mut |fit| {
                    frame.untried_fits.push(fit.clone());
                    ControlFlow::Continue(())
                });
                frame.untried_fits.reverse();
            }
        }
    }

    fn undo(&mut self, frame: &mut Frame) -> bool {
        let Some(taken) = frame.taken.take() else { return false };
        self.bins[taken.bin].free = taken.free_before;
        self.charge(frame.group, taken.bin, taken.gpu_micros, -1);
        true
    }

    fn charge(&mut self, group: usize, bin: usize, gpu_micros: i128, sign: i128) {
        if !self.quota.limit.is_empty() {
            self.quota.used.add_all(&self.groups[group].shape_group.shape.resources, sign);
            self.quota.used.add_gpus(&self.bins[bin].model, sign * gpu_micros);
        }
    }
}
