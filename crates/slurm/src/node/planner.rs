//! Lays out each step on its job's nodes, by what the other steps use.

use crate::job::Job;
use crate::steps::protocol::{StepCards, StepLayout, StepNode, StepRequest};
use crate::submit::layout::spread;

#[derive(Clone, Default)]
struct Room {
    name: String,
    pod: String,
    /// The job's tasks and CPUs on this node.
    tasks: u32,
    cpus: u32,
    used_cpus: u32,
    /// For each of the job's cards here, how many steps have asked for it.
    card_uses: Vec<u32>,
}

#[derive(Default)]
pub struct Planner {
    rooms: Vec<Room>,
    cpus_per_task: u32,
    gpus_per_task: Option<u32>,
    tasks_per_gpu: Option<u32>,
    next_number: u32,
}

impl Room {
    fn free_cpus(&self) -> u32 {
        self.cpus.saturating_sub(self.used_cpus)
    }

    fn free_cards(&self) -> usize {
        self.card_uses.iter().filter(|uses| **uses == 0).count()
    }

    /// The least used first.
    fn choose_cards(&self, count: u32) -> Result<Vec<u32>, String> {
        let mut cards = Vec::from_iter(0..self.card_uses.len() as u32);
        if count as usize > cards.len() {
            return Err(format!(
                "it asks for {count} cards on {}, where the job has {}",
                self.name,
                cards.len()
            ));
        }
        cards.sort_by_key(|card| self.card_uses[*card as usize]);
        cards.truncate(count as usize);
        cards.sort_unstable();
        Ok(cards)
    }
}

fn cards_of(node: &StepNode) -> impl Iterator<Item = usize> {
    let cards = std::collections::BTreeSet::from_iter(node.cards.iter().flatten());
    cards.into_iter().map(|card| *card as usize)
}

impl Planner {
    pub fn new(job: &Job) -> Self {
        let room = |(rank, pod): (usize, &berth_model::job_record::RecordedPod)| Room {
            name: pod.node.clone().unwrap_or_default(),
            pod: job.record.pod_name(rank).to_owned(),
            tasks: job.details.tasks[rank],
            cpus: pod.cpu_milli.div_ceil(1000) as u32,
            used_cpus: 0,
            card_uses: vec![0; pod.gpu_milli.div_ceil(1000) as usize],
        };
        Self {
            rooms: job.record.pods.iter().enumerate().map(room).collect(),
            cpus_per_task: job.details.cpus_per_task.unwrap_or(1),
            gpus_per_task: job.details.gpus_per_task,
            tasks_per_gpu: job.details.tasks_per_gpu,
            next_number: 0,
        }
    }

    /// In order of rank: those that it names, and then the least busy.
    fn choose_nodes(&self, request: &StepRequest) -> Result<Vec<usize>, String> {
        let is_ours = |name: &&String| self.rooms.iter().any(|room| room.name == **name);
        if let Some(other) = request.node_list.iter().find(|name| !is_ours(name)) {
            return Err(format!("the job does not have the node {other}"));
        }
        let mut ranks = Vec::from_iter(request.first_rank.unwrap_or(0) as usize..self.rooms.len());
        ranks.retain(|rank| !request.exclude.contains(&self.rooms[*rank].name));
        let listed = Some(request.node_list.len() as u32).filter(|count| *count > 0);
        let for_tasks =
            request.tasks.map(|tasks| tasks.div_ceil(request.tasks_per_node.unwrap_or(1)));
        let count = match request.nodes.max(listed) {
            Some(count) => count.min(request.tasks.unwrap_or(count)),
            None => for_tasks.unwrap_or(u32::MAX).min(ranks.len() as u32).max(1),
        };
        if count as usize > ranks.len() {
            return Err(format!(
                "it asks for {count} nodes, and has {} to choose from",
                ranks.len()
            ));
        }
        if request.first_rank.is_none() {
            ranks.sort_by_key(|rank| {
                let room = &self.rooms[*rank];
                let lacks_cards = request.cards.is_some() && room.free_cards() == 0;
                (
                    !request.node_list.contains(&room.name),
                    room.free_cpus() == 0 || lacks_cards,
                    room.used_cpus,
                )
            });
        }
        ranks.truncate(count as usize);
        ranks.sort_unstable();
        Ok(ranks)
    }

    /// How many tasks each of `ranks` gets.
    fn count_tasks(&self, request: &StepRequest, ranks: &[usize]) -> Result<Vec<u32>, String> {
        let rooms = || ranks.iter().map(|rank| &self.rooms[*rank]);
        let slots =
            Vec::from_iter(rooms().map(|room| room.cpus / request.cpus_per_task.unwrap_or(1)));
        let of_job = Vec::from_iter(rooms().map(|room| room.tasks));
        let counts = match (request.tasks, request.tasks_per_node) {
            (None, Some(each)) => vec![each; ranks.len()],
            (Some(all), each) if each.is_some() || all != of_job.iter().sum::<u32>() => {
                // Each node gets a task in turn, for as long as it has room.
                let mut counts = vec![0; ranks.len()];
                let most = |index: usize| slots[index].min(each.unwrap_or(u32::MAX));
                let rounds = 0..(0..ranks.len()).map(most).max().unwrap_or(0);
                let turns = rounds
                    .flat_map(|round| (0..ranks.len()).filter(move |index| round < most(*index)));
                for index in turns.take(all as usize) {
                    counts[index] += 1;
                }
                if counts.iter().sum::<u32>() < all { vec![all; ranks.len()] } else { counts }
            }
            _ => of_job,
        };
        let exceeds_limit =
            request.tasks_per_node.is_some_and(|each| counts.iter().any(|count| *count > each));
        if exceeds_limit
            || counts.iter().zip(&slots).any(|(count, slots)| count > slots || *count == 0)
        {
            return Err("More processors requested than permitted".to_owned());
        }
        Ok(counts)
    }

    /// For each of the node's tasks. Empty if they see all the job's cards there.
    fn bind_cards(
        &self,
        request: &StepRequest,
        room: &Room,
        tasks: u32,
        of_total: u32,
    ) -> Result<Vec<Vec<u32>>, String> {
        let for_all = |count| Ok(vec![room.choose_cards(count)?; tasks as usize]);
        let of_job = self.gpus_per_task.filter(|each| {
            !request.binds_no_cards && each.saturating_mul(tasks) as usize <= room.card_uses.len()
        });
        let shared = self.tasks_per_gpu.filter(|each| {
            !request.binds_no_cards && tasks.div_ceil(*each) as usize <= room.card_uses.len()
        });
        match request.cards.or(of_job.map(StepCards::PerTask)).or(shared.map(StepCards::SharedBy)) {
            None => Ok(Vec::new()),
            Some(StepCards::PerTask(0)) => for_all(0),
            Some(StepCards::PerTask(each)) => Ok(room
                .choose_cards(each.saturating_mul(tasks))?
                .chunks(each as usize)
                .map(<[u32]>::to_vec)
                .collect()),
            Some(StepCards::SharedBy(each)) => {
                let cards = room.choose_cards(tasks.div_ceil(each.max(1)))?;
                Ok((0..tasks).map(|task| vec![cards[(task / each.max(1)) as usize]]).collect())
            }
            Some(StepCards::PerNode(count)) => for_all(count),
            Some(StepCards::Total(_)) => for_all(of_total),
        }
    }

    /// `None` if it must wait for another step to end.
    pub fn start(&mut self, request: &StepRequest) -> Result<Option<StepLayout>, String> {
        let ranks = self.choose_nodes(request)?;
        let counts = self.count_tasks(request, &ranks)?;
        let total_cards = if let Some(StepCards::Total(cards)) = request.cards { cards } else { 0 };
        let mut nodes: Vec<StepNode> = Vec::new();
        for ((&rank, tasks), of_total) in
            ranks.iter().zip(counts).zip(spread(total_cards, ranks.len() as u32))
        {
            let room = &self.rooms[rank];
            let cpus = tasks
                .saturating_mul(request.cpus_per_task.unwrap_or(self.cpus_per_task))
                .min(room.cpus);
            nodes.push(StepNode {
                rank,
                name: room.name.clone(),
                pod: room.pod.clone(),
                first_task: nodes.last().map_or(0, |last| last.first_task + last.tasks),
                tasks,
                cpus,
                cards: self.bind_cards(request, room, tasks, of_total)?,
            });
        }
        let is_free = |node: &StepNode| {
            let room = &self.rooms[node.rank];
            node.cpus <= room.free_cpus() && cards_of(node).all(|card| room.card_uses[card] == 0)
        };
        if request.is_exact && !nodes.iter().all(is_free) {
            return Ok(None);
        }
        for node in nodes.iter().filter(|_| !request.overlaps) {
            self.rooms[node.rank].used_cpus += node.cpus;
            for card in cards_of(node) {
                self.rooms[node.rank].card_uses[card] += 1;
            }
        }
        self.next_number += 1;
        Ok(Some(StepLayout { number: self.next_number - 1, overlaps: request.overlaps, nodes }))
    }

    pub fn end(&mut self, step: &StepLayout) {
        for node in step.nodes.iter().filter(|_| !step.overlaps) {
            self.rooms[node.rank].used_cpus -= node.cpus;
            for card in cards_of(node) {
                self.rooms[node.rank].card_uses[card] -= 1;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two nodes, each with two tasks, four CPUs and two cards.
    fn planner() -> Planner {
        let room = |name: &str| Room {
            name: name.to_owned(),
            tasks: 2,
            cpus: 4,
            card_uses: vec![0; 2],
            ..Room::default()
        };
        Planner { rooms: vec![room("a"), room("b")], cpus_per_task: 2, ..Planner::default() }
    }

    fn shown(step: Result<Option<StepLayout>, String>) -> String {
        let node = |node: &StepNode| {
            format!("{}:{}+{}{:?}", node.name, node.first_task, node.tasks, node.cards)
        };
        match step {
            Ok(Some(step)) => Vec::from_iter(step.nodes.iter().map(node)).join(" "),
            Ok(None) => "waits".to_owned(),
            Err(why) => why,
        }
    }

    #[test]
    fn a_step_has_the_jobs_tasks_unless_it_asks_for_others() {
        let step = StepRequest::default;
        for (request, expected) in [
            (step(), "a:0+2[] b:2+2[]"),
            (StepRequest { tasks: Some(1), ..step() }, "a:0+1[]"),
            (StepRequest { tasks: Some(5), ..step() }, "a:0+3[] b:3+2[]"),
            (StepRequest { tasks: Some(9), ..step() }, "More processors requested than permitted"),
            (
                StepRequest { cpus_per_task: Some(3), ..step() },
                "More processors requested than permitted",
            ),
            (StepRequest { tasks_per_node: Some(1), ..step() }, "a:0+1[] b:1+1[]"),
            (StepRequest { node_list: vec!["b".into()], ..step() }, "b:0+2[]"),
            (StepRequest { exclude: vec!["a".into()], tasks: Some(1), ..step() }, "b:0+1[]"),
            (StepRequest { first_rank: Some(1), nodes: Some(1), ..step() }, "b:0+2[]"),
            (
                StepRequest { node_list: vec!["c".into()], ..step() },
                "the job does not have the node c",
            ),
            (
                StepRequest { nodes: Some(3), ..step() },
                "it asks for 3 nodes, and has 2 to choose from",
            ),
            (
                StepRequest { cards: Some(StepCards::PerTask(1)), ..step() },
                "a:0+2[[0], [1]] b:2+2[[0], [1]]",
            ),
            (
                StepRequest { cards: Some(StepCards::Total(3)), ..step() },
                "a:0+2[[0, 1], [0, 1]] b:2+2[[0], [0]]",
            ),
            (
                StepRequest { cards: Some(StepCards::PerNode(3)), ..step() },
                "it asks for 3 cards on a, where the job has 2",
            ),
        ] {
            assert_eq!(shown(planner().start(&request)), expected);
        }
    }

    #[test]
    fn exact_steps_share_no_card_and_wait_for_one_to_be_free() {
        let mut planner = planner();
        let request = StepRequest {
            tasks: Some(1),
            cpus_per_task: Some(1),
            cards: Some(StepCards::Total(1)),
            is_exact: true,
            ..Default::default()
        };
        let steps = Vec::from_iter((0..5).map(|_| planner.start(&request)));
        let expected = ["a:0+1[[0]]", "b:0+1[[0]]", "a:0+1[[1]]", "b:0+1[[1]]", "waits"];
        assert_eq!(Vec::from_iter(steps.iter().cloned().map(shown)), expected);
        planner.end(&steps[3].clone().unwrap().unwrap());
        assert_eq!(shown(planner.start(&request)), "b:0+1[[1]]");
    }
}
