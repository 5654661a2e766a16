//! How many nodes a job has, and what it takes on each.

use anyhow::{Context, bail, ensure};
use berth_slurm_syntax::requests::{Gpus, Gres};

use super::options::Options;
use crate::cluster::Amounts;
use crate::details::Memory;

pub const DEFAULT_SHARDS_PER_GPU: u64 = 100;

/// What the job's queue says about requests.
#[derive(Clone, Copy, Default)]
pub struct QueueDefaults {
    pub cpus_per_gpu: Option<u32>,
    pub shards_per_gpu: Option<u64>,
}

#[derive(Clone, Copy)]
pub struct NodeShare {
    pub tasks: u32,
    /// With no memory, it has no limit.
    pub amounts: Amounts,
}

/// `total` in `parts` that differ by at most one, the larger ones first.
pub fn spread(total: u32, parts: u32) -> impl Iterator<Item = u32> {
    (0..parts).map(move |part| total / parts + u32::from(part < total % parts))
}

impl Options {
    fn gpus_per_node(&self) -> Option<&Gpus> {
        match &self.gres {
            Some(Gres::Cards(gpus) | Gres::Shards(gpus)) => Some(gpus),
            _ => None,
        }
    }

    pub fn gpu_requests(&self) -> impl Iterator<Item = &Gpus> {
        self.gpus
            .iter()
            .chain(self.gpus_per_node())
            .chain(&self.gpus_per_task)
            .filter(|gpus| gpus.milli > 0)
    }

    pub fn gpu_model(&self) -> Option<&str> {
        self.gpu_requests().find_map(|gpus| gpus.model.as_deref())
    }

    /// The number of nodes, if the flags fix it.
    pub fn node_count(&self) -> Option<u32> {
        let of_tasks = self.tasks.zip(self.tasks_per_node).map(|(all, each)| all.div_ceil(each));
        let each = self.gpus_per_node().map(|gpus| gpus.milli).filter(|milli| *milli > 0);
        let of_gpus =
            self.gpus.as_ref().zip(each).map(|(all, each)| all.milli.div_ceil(each).max(1) as u32);
        let count = self.nodes.or(of_tasks).or(of_gpus)?;
        Some(count.min(self.tasks.unwrap_or(count)).max(self.node_list.len() as u32))
    }

    /// The most nodes that its tasks or its cards could be spread over.
    pub fn most_nodes(&self) -> u32 {
        let cards =
            self.gpus.as_ref().map(|gpus| (gpus.milli / 1000) as u32).filter(|cards| *cards > 0);
        self.tasks.into_iter().chain(cards).min().unwrap_or(1)
    }

    fn task_count(&self, nodes: u32) -> u64 {
        let nodes = u64::from(nodes);
        let all_gpus = self
            .gpus
            .as_ref()
            .map(|gpus| gpus.milli)
            .or(self.gpus_per_node().map(|gpus| gpus.milli * nodes));
        let each = self.gpus_per_task.as_ref().map(|gpus| gpus.milli).filter(|milli| *milli > 0);
        self.tasks
            .map(u64::from)
            .or(self.tasks_per_node.map(|each| u64::from(each) * nodes))
            .or(all_gpus
                .zip(self.tasks_per_gpu)
                .map(|(milli, each)| milli.div_ceil(1000).saturating_mul(each.into())))
            .or(all_gpus.zip(each).map(|(all, each)| all / each))
            .unwrap_or(nodes)
    }

    /// In thousandths, for the node of that rank, which has `tasks`.
    fn gpus_on(
        &self,
        rank: usize,
        tasks: u32,
        nodes: u32,
        defaults: QueueDefaults,
    ) -> anyhow::Result<u64> {
        let milli = match (&self.gres, &self.gpus_per_task, &self.gpus) {
            (Some(Gres::Cards(each)), ..) => each.milli,
            (Some(Gres::Shards(each)), ..) => {
                each.milli / defaults.shards_per_gpu.unwrap_or(DEFAULT_SHARDS_PER_GPU)
            }
            (_, Some(each), _) => each.milli.saturating_mul(tasks.into()),
            (.., Some(all)) if nodes == 1 || all.milli == 0 => all.milli,
            (.., Some(all)) => {
                let cards = (all.milli / 1000) as u32;
                ensure!(
                    all.milli % 1000 == 0 && cards >= nodes,
                    "--gpus: {nodes} nodes need at least {nodes} whole cards"
                );
                u64::from(cards / nodes + u32::from((rank as u32) < cards % nodes)) * 1000
            }
            _ => self.tasks_per_gpu.map_or(0, |each| u64::from(tasks.div_ceil(each)) * 1000),
        };
        let for_tasks =
            self.gpus_per_task.as_ref().map_or(0, |each| each.milli.saturating_mul(tasks.into()));
        ensure!(for_tasks <= milli, "--gpus-per-task asks for more cards than a node is to have");
        ensure!(
            milli < 1000 || milli % 1000 == 0,
            "a node can have whole cards or a part of one, but not {}",
            milli as f64 / 1000.0
        );
        Ok(milli)
    }

    /// By rank. The first has the most of everything.
    pub fn layout(&self, nodes: u32, defaults: QueueDefaults) -> anyhow::Result<Vec<NodeShare>> {
        ensure!(
            nodes <= berth_model::limits::GANG_MEMBERS,
            "a job has at most {} nodes",
            berth_model::limits::GANG_MEMBERS
        );
        ensure!(
            self.cpus_per_gpu.and(self.cpus_per_task).is_none(),
            "--cpus-per-gpu is mutually exclusive with --cpus-per-task"
        );
        let tasks = u32::try_from(self.task_count(nodes)).ok().filter(|tasks| *tasks <= 1_000_000);
        let tasks = tasks.context("a job has at most 1000000 tasks")?;
        ensure!(tasks >= nodes, "{nodes} nodes need at least {nodes} tasks, and there are {tasks}");
        if let Some(most) = self.tasks_per_node.filter(|most| tasks.div_ceil(nodes) > *most) {
            bail!("{tasks} tasks do not fit on {nodes} nodes with --ntasks-per-node={most}");
        }
        let share = |(rank, tasks): (usize, u32)| {
            let gpu_milli = self.gpus_on(rank, tasks, nodes, defaults)?;
            let for_cards = |each: u64| each.saturating_mul(gpu_milli).div_ceil(1000);
            let cpus = match (self.cpus_per_task, self.cpus_per_gpu.or(defaults.cpus_per_gpu)) {
                (Some(each), _) => u64::from(each) * u64::from(tasks),
                (None, each) => for_cards(each.unwrap_or(0).into()).max(tasks.into()),
            };
            let memory_mib = match self.memory {
                Some(Memory::PerNode(mib)) => mib,
                Some(Memory::PerCpu(mib)) => mib.saturating_mul(cpus),
                Some(Memory::PerGpu(mib)) => for_cards(mib),
                None => 0,
            };
            Ok(NodeShare { tasks, amounts: Amounts { cpus, memory_mib, gpu_milli } })
        };
        spread(tasks, nodes).enumerate().map(share).collect()
    }
}
