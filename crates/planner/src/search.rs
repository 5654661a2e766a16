//! A bounded backtracking search for a gang that the policy's own choices did not fit.
//!
//! It works on copies of the nodes' rooms, so a failure leaves nothing behind. The stack is
//! explicit because a gang can have thousands of members.

use std::ops::ControlFlow;
use std::sync::Arc;

use berth_model::card_fit::{CardFit, each_fit};
use berth_model::placement::Placement;
use berth_model::usage::QueueUsage;
use berth_model::{HashMap, HashSet, names};

use crate::cluster::Cluster;
use crate::gang::Alike;
use crate::group::{Request, least_total};
use crate::profiles::Reach;
use crate::room::{Need, Room};

/// Nodes looked at: some tens of milliseconds, and enough to settle any gang of a few pods.
const STEPS: usize = 300_000;
const STEPS_PER_MEMBER: usize = 100;
/// Shapes times nodes, above which even setting up would take too long.
const SIZE_MAX: usize = 20_000_000;

/// A node that some member could use.
struct Bin {
    node: usize,
    /// Equal for bins that the same members accept.
    family: usize,
    room: Room,
    model: Arc<str>,
}

/// Members of one shape, with the bins they fit, best first.
struct Part<'a> {
    alike: &'a Alike<'a>,
    need: Need,
    bins: Vec<usize>,
    /// Members of the parts after this one.
    later_members: usize,
}

/// The decision about one member.
#[derive(Default)]
struct Frame {
    part: usize,
    /// Which of the part's members.
    nth: usize,
    /// The next of the part's bins to try. Like members take bins in order, never going back.
    cursor: usize,
    untried_fits: Vec<CardFit>,
    /// Bins in a state that has been tried need not be tried again.
    tried: HashSet<(usize, Room)>,
    taken: Option<Taken>,
    /// It has been left out, with the rest of its part.
    passed_over: bool,
}

struct Taken {
    bin: usize,
    room_before: Room,
    fit: CardFit,
    gpu_micros: i128,
}

pub fn search(
    cluster: &mut Cluster,
    groups: &[Alike],
    request: Request,
) -> Option<Vec<(usize, Placement)>> {
    if groups.len() * cluster.nodes.len() > SIZE_MAX {
        return None;
    }
    let reaches: Vec<Reach> =
        groups.iter().map(|alike| cluster.reach(&alike.shape.constraints)).collect();
    let mut bins = gather_bins(cluster, &reaches, request.need);
    let parts = order_parts(cluster, groups, &reaches, &bins);
    if !has_enough_in_total(&bins, &parts, request) {
        return None;
    }
    let steps = STEPS + STEPS_PER_MEMBER * request.need;
    let frames = Search { parts: &parts, bins: &mut bins, quota: request.quota.clone(), steps }
        .run(request.need)?;
    let placed = frames.into_iter().filter_map(|frame| {
        let (alike, taken) = (parts[frame.part].alike, frame.taken?);
        let node = &cluster.nodes[bins[taken.bin].node];
        Some((
            alike.members[frame.nth],
            Placement::new(node.id, &node.book, alike.shape, &taken.fit),
        ))
    });
    Some(placed.collect())
}

/// Of nodes that are interchangeable, no more than the gang could use.
fn gather_bins(cluster: &mut Cluster, reaches: &[Reach], need: usize) -> Vec<Bin> {
    let pinned = reaches.iter().filter_map(|reach| match reach {
        Reach::Pinned(pinned) => Some(pinned.nodes.iter().map(|(node, _)| *node)),
        Reach::Column(_) => None,
    });
    let pinned: HashSet<usize> = pinned.flatten().collect();
    let mut counts: HashMap<(usize, usize), usize> = HashMap::default();
    let mut bins = Vec::new();
    for node in 0..cluster.nodes.len() {
        let family = match pinned.contains(&node) {
            true => cluster.profiles.count() + node,
            false => cluster.profiles.of_node(node) as usize,
        };
        let count = counts.entry((family, cluster.class_of(node))).or_default();
        *count += 1;
        if *count <= need {
            bins.push(Bin {
                node,
                family,
                model: cluster.nodes[node].book.model.clone(),
                room: Room::of(&cluster.nodes[node].book, &mut cluster.resources),
            });
        }
    }
    bins
}

/// The shapes with the fewest places go first.
fn order_parts<'a>(
    cluster: &Cluster,
    groups: &'a [Alike],
    reaches: &[Reach],
    bins: &[Bin],
) -> Vec<Part<'a>> {
    let mut parts = Vec::new();
    for (alike, reach) in groups.iter().zip(reaches) {
        let need = Need::of(alike.shape, &cluster.resources);
        let fitting = bins.iter().enumerate().filter_map(|(number, bin)| {
            let preference = cluster.profiles.preference(reach, bin.node)?;
            let copies = bin.room.copies_at_most(&need).min(u32::MAX.into());
            (copies > 0).then_some((
                preference,
                copies,
                free_gpu_milli(&bin.room),
                bin.room.cpu,
                number,
            ))
        });
        let mut fitting: Vec<_> = fitting.collect();
        fitting.sort_unstable();
        let places: u64 = fitting.iter().map(|(_, copies, ..)| copies).sum();
        let bins = fitting.into_iter().map(|(.., number)| number).collect();
        parts.push((places, Part { alike, need, bins, later_members: 0 }));
    }
    parts.sort_by_key(|(places, _)| *places);
    let mut parts: Vec<Part> = parts.into_iter().map(|(_, part)| part).collect();
    let mut later = 0;
    for part in parts.iter_mut().rev() {
        part.later_members = later;
        later += part.alike.members.len();
    }
    parts
}

fn free_gpu_milli(room: &Room) -> i128 {
    room.cards.iter().map(|card| i128::from(card.free.milli)).sum()
}

/// Spares the search the cases that it is slowest to rule out.
fn has_enough_in_total(bins: &[Bin], parts: &[Part], request: Request) -> bool {
    let used: HashSet<usize> = parts.iter().flat_map(|part| &part.bins).copied().collect();
    let free =
        |amount: fn(&Room) -> i128| used.iter().map(|&bin| amount(&bins[bin].room)).sum::<i128>();
    let members = || request.members.iter();
    let asked =
        |resource| least_total(members().map(|shape| shape.resources.get(resource)), request.need);
    least_total(members().map(|shape| shape.gpu_milli()), request.need) <= free(free_gpu_milli)
        && asked(names::CPU) <= free(|room| room.cpu.into())
        && asked(names::MEMORY) <= free(|room| room.memory.into())
}

struct Search<'a> {
    parts: &'a [Part<'a>],
    bins: &'a mut [Bin],
    quota: QueueUsage,
    steps: usize,
}

impl Search<'_> {
    fn run(mut self, need: usize) -> Option<Vec<Frame>> {
        let mut frames = vec![Frame::default()];
        let mut placed = 0;
        while self.steps > 0 {
            let frame = frames.last_mut()?;
            placed -= usize::from(self.undo(frame));
            let part = &self.parts[frame.part];
            let left_in_part = part.alike.members.len() - frame.nth;
            let next_part = Frame { part: frame.part + 1, ..Frame::default() };

            if placed + left_in_part + part.later_members >= need && self.advance(frame) {
                placed += 1;
                if placed == need {
                    return Some(frames);
                }
                if left_in_part > 1 {
                    let (part, nth, cursor) = (frame.part, frame.nth + 1, frame.cursor - 1);
                    frames.push(Frame { part, nth, cursor, ..Frame::default() });
                } else {
                    frames.push(next_part);
                }
            } else if !frame.passed_over && placed + part.later_members >= need {
                frame.passed_over = true;
                frames.push(next_part);
            } else {
                frames.pop();
            }
        }
        None
    }

    /// Puts the frame's member in its next untried place, if there is one.
    fn advance(&mut self, frame: &mut Frame) -> bool {
        let part = &self.parts[frame.part];
        loop {
            self.steps = self.steps.saturating_sub(1);
            if let Some(fit) = frame.untried_fits.pop() {
                let bin = part.bins[frame.cursor - 1];
                let Bin { room, model, .. } = &mut self.bins[bin];
                let gpu_micros =
                    fit.quota_micros(&part.need.cards, |slot| room.cards[slot].card_mib);
                if self.quota.exceeded(&part.alike.shape.resources).is_none()
                    && self.quota.gpu_budget(model).is_none_or(|budget| gpu_micros <= budget)
                {
                    let room_before = std::mem::replace(room, room.after(&part.need, &fit));
                    self.charge(frame.part, bin, gpu_micros, 1);
                    frame.taken = Some(Taken { bin, room_before, fit, gpu_micros });
                    return true;
                }
                continue;
            }
            let Some(&bin) = part.bins.get(frame.cursor) else { return false };
            frame.cursor += 1;
            let Bin { family, room, .. } = &self.bins[bin];
            if room.copies_at_most(&part.need) > 0
                && frame.tried.insert((*family, room.clone().canonical()))
            {
                each_fit(&part.need.cards, &room.cards, &mut |fit| {
                    frame.untried_fits.push(fit.clone());
                    ControlFlow::Continue(())
                });
                frame.untried_fits.reverse();
            }
        }
    }

    fn undo(&mut self, frame: &mut Frame) -> bool {
        let Some(taken) = frame.taken.take() else { return false };
        self.bins[taken.bin].room = taken.room_before;
        self.charge(frame.part, taken.bin, taken.gpu_micros, -1);
        true
    }

    fn charge(&mut self, part: usize, bin: usize, gpu_micros: i128, sign: i128) {
        if !self.quota.limit.is_empty() {
            self.quota.used.add_all(&self.parts[part].alike.shape.resources, sign);
            self.quota.used.add_gpus(&self.bins[bin].model, sign * gpu_micros);
        }
    }
}
