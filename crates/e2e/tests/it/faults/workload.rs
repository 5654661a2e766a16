//! A small cluster and its work, made from a seed. Every group fits the cluster when that is empty.

use std::time::Duration;

use rand::RngExt;
use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;

use super::nodes::{self, CARD_MIB, CARDS, CORES, MEMORY_GIB, NUMA_NODES, SEATS};

/// The queues that each limit counts, and the limit in thousandths of a GPU.
pub const LIMITS: [(&[&str], u32); 2] = [(&["left", "right"], 8000), (&["apart"], 6000)];
/// The guarantee of each queue that takes pods, in thousandths of a GPU.
pub const GUARANTEES: [(&str, u32); 3] = [("left", 3000), ("right", 2000), ("apart", 2000)];
pub const LAST_ARRIVAL_MILLIS: u64 = 25_000;
/// Unix logins. An agent that is not root runs as the first.
pub const ACCOUNTS: [&str; 2] = ["vision", "speech"];
pub const RESERVED_FOR: &str = "course";
const GROUPS: usize = 14;
const MOVABLE_GROUPS: usize = 7;

#[derive(Debug)]
pub struct Workload {
    pub nodes: usize,
    pub tainted_node: Option<usize>,
    /// The tainted node is cordoned instead, which the same pods tolerate.
    pub taint_is_cordon: bool,
    /// The node whose agent is not root.
    pub rootless_node: Option<usize>,
    /// The node that lacks the second account. Its agent finds that out from the first such pod.
    pub node_without_account: Option<usize>,
    /// Without that node, some groups are of Kubernetes, and must wait for ever.
    pub has_kubernetes_node: bool,
    pub groups: Vec<Group>,
    pub reservation: Option<Reservation>,
}

/// One member, for the queue [`RESERVED_FOR`]. Its times are by the ledger's clock.
#[derive(Clone, Copy, Debug)]
pub struct Reservation {
    pub cards: u32,
    pub starts_after: Duration,
    pub duration: Duration,
}

/// Pods that are alike. They are named `gNUMBER-INDEX`, and a Job's retries `gNUMBER-INDEX-rN`.
#[derive(Debug)]
pub struct Group {
    pub number: usize,
    pub queue: &'static str,
    /// How many pods there are at once. For a Job, the parallelism.
    pub size: usize,
    pub gang: Option<Gang>,
    pub job: Option<Job>,

    pub gpus: Gpus,
    pub cores: u32,
    pub pins_cores: bool,
    pub memory_gib: u32,
    pub node_rule: Option<NodeRule>,
    pub tolerates_taint: bool,
    pub pod_rule: Option<PodRule>,
    /// How many volumes the pods share that count against a node's attach limit.
    pub attached_volumes: u32,
    pub unbound_claim: Option<UnboundClaim>,
    pub seats: Option<Seats>,
    /// Whom the pods' plain processes run as. `None` for an administrator's containers.
    pub account: Option<&'static str>,
    pub is_on_kubernetes: bool,

    pub priority: i32,
    pub non_preemptible: bool,
    pub is_movable: bool,
    pub grace_seconds: u32,
    /// A pod may run for longer than it declares.
    pub declared_seconds: Option<u32>,
    pub arrives_after: Duration,
    pub runs_for: Duration,
    /// The chance that a run fails, even once the faults have ended.
    pub failure_rate: f64,
}

#[derive(Clone, Copy, Debug)]
pub struct Gang {
    pub min_member: usize,
    /// Without a `replaceWithin`, a member's failure may fail the rest.
    pub has_replace_within: bool,
    pub layout: Option<Layout>,
}

#[derive(Clone, Copy, Debug)]
pub struct Job {
    pub completions: usize,
    pub backoff_limit: usize,
    pub deadline: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    /// A required topology.
    Within(Domain),
    /// A deploy strategy. EACH and FILL name just as many nodes as the gang needs.
    Strategy { kind: &'static str, per_node: usize },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Domain {
    Node,
    Zone,
}

#[derive(Clone, Copy, Debug)]
pub enum Gpus {
    Whole(u32),
    /// The share takes that fraction of the card's memory too.
    Milli(u32),
    Mib(u32),
    MilliAndMib(u32, u32),
}

/// What a pod requires of its node.
#[derive(Clone, Copy, Debug)]
pub enum NodeRule {
    Selector(usize),
    /// Required node affinity.
    NotOn(usize),
    GpuModel(&'static str),
    NotGpuModel(&'static str),
    VolumeInZone(usize),
}

/// What a pod requires of other pods: those with the same rule, unless it names a group.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PodRule {
    HostPort,
    AntiAffinity,
    /// All of them write one disk, so no two may share a node.
    Disk,
    /// All of them mount one `ReadWriteOncePod` volume claim.
    ExclusiveVolume,
    Spread,
    /// Required affinity, by zone, to the pods of the same group.
    Affinity,
    /// Required affinity, by node, to the pods of an earlier group.
    Beside(usize),
    /// Required anti-affinity, by zone, to the pods of an earlier group. It binds those pods too.
    AwayFrom(usize),
}

/// A volume claim that a group's pods share, and that is bound on the node of the first of them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum UnboundClaim {
    /// Its volume is provisioned, which only that zone allows.
    ProvisionedIn(usize),
    /// It takes the one local volume of its node. The first node has none.
    Local,
}

/// Which pods of a group ask the resource plugin for a seat.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Seats {
    EachPod,
    FirstPod,
}

impl Domain {
    pub fn of(self, node: usize) -> usize {
        match self {
            Self::Node => node,
            Self::Zone => nodes::zone(node),
        }
    }
}

impl Gpus {
    pub fn cards(self) -> u32 {
        if let Self::Whole(cards) = self { cards } else { 1 }
    }

    pub fn milli_of_each(self) -> u32 {
        match self {
            Self::Whole(_) => 1000,
            Self::Milli(milli) | Self::MilliAndMib(milli, _) => milli,
            Self::Mib(_) => 0,
        }
    }

    pub fn mib_of_each(self) -> u32 {
        match self {
            Self::Whole(_) => CARD_MIB,
            Self::Milli(milli) => CARD_MIB * milli / 1000,
            Self::Mib(mib) | Self::MilliAndMib(_, mib) => mib,
        }
    }

    /// The thousandths of a GPU that a queue is charged: the larger of the two fractions.
    pub fn charge(self) -> u32 {
        self.cards() * self.milli_of_each().max(self.mib_of_each() * 1000 / CARD_MIB)
    }
}

impl Workload {
    pub fn new(random: &mut ChaCha8Rng) -> Self {
        let nodes = random.random_range(2..=3);
        let mut some_node = || maybe(0.4, random, |random| random.random_range(0..nodes));
        let mut workload = Self {
            nodes,
            tainted_node: some_node(),
            rootless_node: some_node(),
            node_without_account: some_node(),
            taint_is_cordon: random.random_bool(0.3),
            has_kubernetes_node: random.random_bool(0.3),
            groups: Vec::new(),
            reservation: None,
        };
        while workload.groups.len() < GROUPS {
            let group = Group::new(&workload, random);
            if workload.fits_when_empty(&group) {
                workload.groups.push(group);
            }
        }
        if random.random_bool(0.4) {
            workload.add_movable_pods(random);
        }
        if random.random_bool(0.25) {
            workload.add_reservation(random);
        }
        workload
    }

    /// Few groups of the usual mix are plain enough to be moved.
    fn add_movable_pods(&mut self, random: &mut ChaCha8Rng) {
        for _ in 0..MOVABLE_GROUPS {
            let gpus = pick(&[Gpus::Milli(300), Gpus::Milli(600), Gpus::Whole(1)], random);
            let arrives_after = Duration::from_millis(random.random_range(0..8000));
            self.groups.push(Group {
                gpus,
                arrives_after,
                is_movable: true,
                runs_for: Duration::from_secs(30),
                ..Group::plain(self, random)
            });
        }
    }

    /// It starts amid the faults, or after them with borrowers in its room.
    fn add_reservation(&mut self, random: &mut ChaCha8Rng) {
        let (starts_after, duration) = pick(&[(20, 100), (100, 20)], random);
        let cards = pick(&[2, CARDS], random);
        self.reservation = Some(Reservation {
            cards,
            starts_after: Duration::from_secs(starts_after),
            duration: Duration::from_secs(duration),
        });
        self.groups.push(Group {
            queue: RESERVED_FOR,
            gpus: Gpus::Whole(cards),
            runs_for: Duration::from_secs(3),
            ..Group::plain(self, random)
        });
        for _ in 0..2 * self.nodes {
            self.groups.push(Group {
                gpus: Gpus::Whole(2),
                priority: 0,
                runs_for: Duration::from_secs(starts_after),
                ..Group::plain(self, random)
            });
        }
    }

    pub fn group_of(&self, pod: &str) -> &Group {
        &self.groups[pod[1..].split('-').next().unwrap().parse::<usize>().unwrap()]
    }

    pub fn is_open_to(&self, group: &Group, node: usize) -> bool {
        let meets_rule = match group.node_rule {
            None => true,
            Some(NodeRule::Selector(selected)) => node == selected,
            Some(NodeRule::NotOn(refused)) => node != refused,
            Some(NodeRule::GpuModel(model)) => nodes::gpu_model(node) == model,
            Some(NodeRule::NotGpuModel(model)) => nodes::gpu_model(node) != model,
            Some(NodeRule::VolumeInZone(zone)) => nodes::zone(node) == zone,
        };
        let can_have_volume = match group.unbound_claim {
            None => true,
            Some(UnboundClaim::ProvisionedIn(zone)) => nodes::zone(node) == zone,
            Some(UnboundClaim::Local) => node != 0,
        };
        let needs_root = group.account.is_some_and(|account| account != ACCOUNTS[0]);
        meets_rule
            && can_have_volume
            && (group.tolerates_taint || self.tainted_node != Some(node))
            && (!needs_root || self.rootless_node != Some(node))
    }

    pub fn lacks_account(&self, group: &Group, node: usize) -> bool {
        self.node_without_account == Some(node) && group.account == Some(ACCOUNTS[1])
    }

    /// May say no to a group that fits, but never yes to one that does not.
    fn fits_when_empty(&self, group: &Group) -> bool {
        let mut per_node = group.copies_on_empty_node();
        let mut domain = (group.pod_rule == Some(PodRule::Affinity)).then_some(Domain::Zone);
        match group.layout() {
            Some(Layout::Within(required)) => domain = Some(required),
            // A strategy counts only free capacity, and looks for no domain.
            Some(Layout::Strategy { per_node: wanted, .. })
                if wanted > per_node || domain.is_some() =>
            {
                return false;
            }
            Some(Layout::Strategy { per_node: wanted, .. }) => per_node = wanted,
            None => {}
        }
        if group.unbound_claim.is_some() {
            if matches!(group.layout(), Some(Layout::Strategy { .. })) {
                return false;
            }
            domain = Some(Domain::Node);
        }
        let is_open =
            |node: &usize| self.is_open_to(group, *node) && !self.lacks_account(group, *node);
        let open = Vec::from_iter((0..self.nodes).filter(is_open));
        let domain_of = |node: &usize| domain.map(|domain| domain.of(*node));
        let nodes_beside = |node| open.iter().filter(|n| domain_of(n) == domain_of(node)).count();
        let most_nodes = open.iter().map(nodes_beside).max().unwrap_or(0);
        most_nodes * per_node >= group.size
            && (group.size == 1 || group.pod_rule != Some(PodRule::ExclusiveVolume))
    }
}

impl Group {
    fn new(workload: &Workload, random: &mut ChaCha8Rng) -> Self {
        use Gpus::{Mib, Milli, MilliAndMib, Whole};
        use PodRule::{Affinity, AntiAffinity, Disk, ExclusiveVolume, HostPort, Spread};
        let number = workload.groups.len();
        let nodes = workload.nodes;
        let size = pick(&[1, 1, 2, 2, 3, 3, 3], random);
        let job = maybe(0.25, random, |random| Job::new(size, random));
        let gang_chance = if job.is_some() || size == 1 { 0.5 } else { 1.0 };
        // Some runs outlast a partition, so that a lost node comes back with them.
        let longest_run_millis =
            if job.is_some() { 8000 } else { pick(&[10_000, 15_000, 15_000, 40_000], random) };
        let shares = [Milli(300), Milli(600), Mib(16_000), MilliAndMib(200, 24_000)];
        let mut pod_rules =
            vec![HostPort, AntiAffinity, Disk, ExclusiveVolume, Spread, Spread, Affinity];
        if number > 0 {
            let earlier = random.random_range(0..number);
            pod_rules.extend([PodRule::Beside(earlier), PodRule::AwayFrom(earlier)]);
        }
        let zone = nodes::zone(random.random_range(0..nodes));
        let claims = [UnboundClaim::ProvisionedIn(zone), UnboundClaim::Local, UnboundClaim::Local];
        // A Job's pods all come from one template.
        let seats = if job.is_some() {
            Seats::EachPod
        } else {
            pick(&[Seats::EachPod, Seats::FirstPod], random)
        };
        Self {
            number,
            queue: pick(&GUARANTEES, random).0,
            size,
            gang: maybe(gang_chance, random, |random| Gang::new(size, random)),
            job,
            gpus: maybe(0.4, random, |random| pick(&shares, random))
                .unwrap_or(Whole(pick(&[1, 1, 2], random))),
            cores: random.random_range(1..=5),
            pins_cores: random.random_bool(0.25),
            memory_gib: pick(&[1, 4, 12, 20, 30], random),
            node_rule: maybe(0.35, random, |random| NodeRule::new(nodes, random)),
            tolerates_taint: random.random(),
            pod_rule: maybe(0.55, random, |random| pick(&pod_rules, random)),
            attached_volumes: maybe(0.25, random, |random| random.random_range(1..=2)).unwrap_or(0),
            unbound_claim: maybe(0.25, random, |random| pick(&claims, random)),
            seats: random.random_bool(0.25).then_some(seats),
            account: maybe(0.3, random, |random| pick(&ACCOUNTS, random)),
            is_on_kubernetes: !workload.has_kubernetes_node && random.random_bool(0.03),
            priority: random.random_range(0..3),
            non_preemptible: size == 1 && random.random_bool(0.3),
            is_movable: false,
            grace_seconds: random.random_range(0..3),
            declared_seconds: maybe(0.4, random, |random| random.random_range(1..15)),
            arrives_after: Duration::from_millis(random.random_range(0..LAST_ARRIVAL_MILLIS)),
            runs_for: Duration::from_millis(random.random_range(1000..longest_run_millis)),
            failure_rate: if job.is_some() { pick(&[0.0, 0.3, 0.6], random) } else { 0.0 },
        }
    }

    /// One pod that any node takes.
    fn plain(workload: &Workload, random: &mut ChaCha8Rng) -> Self {
        Self {
            size: 1,
            gang: None,
            job: None,
            cores: 1,
            pins_cores: false,
            memory_gib: 1,
            node_rule: None,
            tolerates_taint: true,
            pod_rule: None,
            attached_volumes: 0,
            unbound_claim: None,
            seats: None,
            account: None,
            is_on_kubernetes: false,
            non_preemptible: false,
            declared_seconds: None,
            failure_rate: 0.0,
            ..Self::new(workload, random)
        }
    }

    pub fn name(&self) -> String {
        format!("g{}", self.number)
    }

    pub fn min_member(&self) -> usize {
        self.gang.map_or(1, |gang| gang.min_member)
    }

    pub fn layout(&self) -> Option<Layout> {
        self.gang?.layout
    }

    pub fn needs_seat(&self, pod: &str) -> bool {
        match self.seats {
            None => false,
            Some(Seats::EachPod) => true,
            Some(Seats::FirstPod) => pod.ends_with("-0"),
        }
    }

    /// No node is of the group's platform, or the pods that it must be beside may all have ended.
    pub fn may_wait_for_ever(&self) -> bool {
        self.is_on_kubernetes || matches!(self.pod_rule, Some(PodRule::Beside(_)))
    }

    fn copies_on_empty_node(&self) -> usize {
        let by_rule = match self.pod_rule {
            None | Some(PodRule::Affinity | PodRule::Beside(_) | PodRule::AwayFrom(_)) => u32::MAX,
            Some(_) => 1,
        };
        let by_seats = if self.seats.is_some() { SEATS } else { u32::MAX };
        let by_cores = if self.pins_cores { NUMA_NODES } else { CORES / self.cores };
        let by_cards = CARDS / self.gpus.cards();
        by_rule.min(by_seats).min(by_cores).min(by_cards).min(MEMORY_GIB / self.memory_gib) as usize
    }
}

impl Gang {
    fn new(size: usize, random: &mut ChaCha8Rng) -> Self {
        let strategy = Layout::Strategy {
            kind: pick(&["AUTO", "EACH", "FILL"], random),
            per_node: random.random_range(1..=2),
        };
        let topology = Layout::Within(pick(&[Domain::Node, Domain::Zone], random));
        Self {
            min_member: if random.random() { random.random_range(1..=size) } else { size },
            has_replace_within: random.random_bool(0.7),
            layout: maybe(0.45, random, |random| pick(&[strategy, topology], random)),
        }
    }
}

impl Job {
    fn new(parallelism: usize, random: &mut ChaCha8Rng) -> Self {
        Self {
            completions: parallelism + random.random_range(0..=3),
            backoff_limit: random.random_range(0..=3),
            deadline: maybe(0.3, random, |random| Duration::from_secs(random.random_range(5..40))),
        }
    }
}

impl NodeRule {
    fn new(nodes: usize, random: &mut ChaCha8Rng) -> Self {
        let node = random.random_range(0..nodes);
        let rules = [
            Self::Selector(node),
            Self::NotOn(node),
            Self::GpuModel(nodes::gpu_model(node)),
            Self::NotGpuModel(nodes::gpu_model(node)),
            Self::VolumeInZone(nodes::zone(node)),
        ];
        pick(&rules, random)
    }
}

fn pick<T: Copy>(choices: &[T], random: &mut ChaCha8Rng) -> T {
    *choices.choose(random).unwrap()
}

fn maybe<T>(
    chance: f64,
    random: &mut ChaCha8Rng,
    make: impl FnOnce(&mut ChaCha8Rng) -> T,
) -> Option<T> {
    random.random_bool(chance).then(|| make(random))
}
