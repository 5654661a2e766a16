//! The agent: it adopts what already runs, joins, and gives each pod that it is ordered to run a task.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use berth_devices::{Dirs, Manager, Sockets};
use berth_model::node_info::NodeInfo;
use berth_model::run::{DesiredState, RunId, DesiredRun};
use berth_settings::AgentSettings;
use berth_runtime::{Process, Shutdown};
use futures_util::StreamExt;
use inotify::{Inotify, WatchDescriptor, Watches};
use tokio::sync::{Notify, watch};

use crate::accounts::Accounts;
use crate::gpus::Gpus;
use crate::host;
use crate::link::{Link, LinkError};
use crate::readiness::Readiness;
use crate::reporter::Reporter;
use crate::store::{self, Checkpoint, Record, Resources, RunDir};
use crate::{admit, facts, processes, supervisor, tend, usage};

const LOOK_EVERY: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Ordered,
    /// It has devices, and perhaps processes.
    Live,
    /// Kept until the orders leave it out, so that it is not run again.
    Over,
}

#[derive(Clone)]
pub struct Run {
    pub phase: Phase,
    pub dir: RunDir,
    /// `None` while its checkpoint is damaged.
    pub order: Option<Arc<DesiredRun>>,
    /// Set while it uses more GPU memory than its share.
    pub overrun: Option<String>,
    /// Something about it may have changed.
    pub stir: Arc<Notify>,
    pub watch: Option<WatchDescriptor>,
}

#[derive(Default)]
pub struct Work {
    /// `None` until the ledger has been heard from.
    pub orders: Option<Arc<DesiredState>>,
    pub runs: BTreeMap<RunId, Run>,
}

pub struct Agent {
    pub(crate) settings: AgentSettings,
    pub(crate) name: String,
    pub(crate) state_dir: PathBuf,
    pub(crate) accounts: Accounts,
    /// Whether systemd gives each pod a cgroup of its own.
    pub(crate) has_scopes: bool,
    pub(crate) machine: NodeInfo,
    pub(crate) link: Link,
    pub(crate) manager: Manager,
    pub(crate) gpus: Gpus,
    pub(crate) readiness: Readiness,
    pub(crate) reporter: Reporter,
    /// Pods take turns to send their output, to keep the node within the gateway's rate.
    pub(crate) output_turns: tokio::sync::Mutex<()>,
    pub(crate) work: watch::Sender<Work>,
    /// Without them, a pod's files are looked at once a second.
    pub(crate) watches: std::sync::OnceLock<Watches>,
}

impl Agent {
    pub async fn new(settings: AgentSettings) -> anyhow::Result<Arc<Self>> {
        // Its environment holds its token, and a pod may run as the same user.
        rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable)?;
        let (link, name, server) = Link::of(&settings)?;
        let state_dir = settings.state_dir.clone().map_or_else(host::default_state_dir, Ok)?;
        let state_dir = std::path::absolute(state_dir)?;
        let scratch_dir = settings.allow.processes.then(std::env::temp_dir);
        let folders = [state_dir.clone()].into_iter().chain(scratch_dir).collect();
        Ok(Arc::new(Self {
            link,
            state_dir,
            readiness: Readiness::new(folders, settings.docker_socket.clone()),
            output_turns: Default::default(),
            accounts: Accounts::new(settings.pod_user.as_deref())?,
            has_scopes: supervisor::can_have_scopes().await,
            machine: NodeInfo {
                version: env!("CARGO_PKG_VERSION").to_owned(),
                address: settings.node_address.clone().unwrap_or_else(|| host::address(&server)),
                architecture: host::architecture(),
                capacity: host::capacity(&settings),
                cores: host::cores(),
                runs_processes: settings.allow.processes,
                has_fake_cards: settings.fake_gpus.is_some(),
                ..NodeInfo::default()
            },
            manager: Manager::new(settings.plugin_timeout),
            gpus: Gpus::start(&settings).await,
            reporter: Reporter::default(),
            work: watch::Sender::default(),
            watches: Default::default(),
            name,
            settings,
        }))
    }

    pub fn is_connected(&self) -> bool {
        self.reporter.is_connected()
    }

    /// It needs a runtime with one thread: it counts on nothing else happening between two awaits.
    /// Pods go on running after it returns.
    pub async fn run(self: &Arc<Self>, shutdown: &Shutdown) -> anyhow::Result<()> {
        let _lock = store::lock(&self.state_dir)?;
        self.manager.offer(facts::own_devices(&self.gpus.latest()));
        let _sockets = self.open_sockets().await?;
        let inotify = Inotify::init().and_then(|inotify| inotify.into_event_stream(vec![0; 4096]));
        let events = inotify
            .inspect_err(|error| {
                tracing::warn!("pods' files cannot be watched, so news of them is slower: {error}")
            })
            .ok();
        events.iter().for_each(|events| _ = self.watches.set(events.watches()));
        self.readiness.check(false);
        self.adopt();
        if self.settings.allow.processes && !self.has_scopes && !supervisor::can_limit() {
            tracing::warn!(
                "this agent may not make cgroups, so plain processes have no limits and no fence"
            );
        }

        let stirring = futures_util::stream::iter(events).flatten().for_each(async |event| {
            let (work, watch) = (self.work.borrow(), event.ok().map(|event| event.wd));
            work.runs
                .values()
                .filter(|run| run.watch == watch)
                .for_each(|run| run.stir.notify_one());
        });
        tokio::select! {
            Err(error) = self.reporter.run(&self.link, host::machine(), || self.facts()) => return Err(self.give_way(error)),
            Err(error) = self.reporter.follow_orders(&self.link, &self.state_dir, |orders| self.take_orders(orders)) => return Err(self.give_way(error)),
            _ = async { tokio::join!(stirring, self.follow_devices(), self.follow_accounts(), usage::measure(self)) } => {}
            () = shutdown.cancelled() => {}
        }
        self.link.say_goodbye().await;
        Ok(())
    }

    /// A newer agent on this machine adopts the pods. One on another has had them requeued.
    fn give_way(&self, error: anyhow::Error) -> anyhow::Error {
        if matches!(error.downcast_ref(), Some(LinkError::OtherAgent(why)) if !why.contains(&host::machine()))
        {
            let work = self.work.borrow();
            let records = work.runs.values().filter_map(|run| store::read::<Record>(&run.dir.path));
            records
                .for_each(|record| drop(record.supervisor.signal(rustix::process::Signal::TERM)));
        }
        error
    }

    async fn open_sockets(&self) -> anyhow::Result<Option<Sockets>> {
        let settings = &self.settings;
        if !settings.device_plugins {
            return Ok(None);
        }
        let plugins = settings
            .plugin_dir
            .clone()
            .unwrap_or_else(|| host::default_plugin_dir(&self.state_dir));
        let mut dirs = Dirs::around(std::path::absolute(plugins)?);
        dirs.registry =
            std::path::absolute(settings.plugin_registry_dir.as_ref().unwrap_or(&dirs.registry))?;
        dirs.pod_resources = std::path::absolute(
            settings.pod_resources_dir.as_ref().unwrap_or(&dirs.pod_resources),
        )?;
        store::read(&self.state_dir)
            .into_iter()
            .flat_map(|Resources(names)| names)
            .for_each(|name| self.manager.expect(&name));
        Sockets::open(&self.manager, &dirs).await.map(Some)
    }

    fn facts(&self) -> NodeInfo {
        let may_use_docker =
            rustix::fs::access(&self.settings.docker_socket, rustix::fs::Access::WRITE_OK).is_ok();
        let machine = NodeInfo {
            runs_containers: self.settings.allow.containers && may_use_docker,
            trouble: self.readiness.trouble(),
            accounts: self.accounts.facts(),
            ..self.machine.clone()
        };
        facts::with_devices(machine, &self.manager, &self.gpus.latest())
    }

    async fn follow_accounts(&self) {
        loop {
            tokio::time::sleep(LOOK_EVERY).await;
            self.accounts.look_again().await;
            self.reporter.look_at_facts();
        }
    }

    async fn follow_devices(&self) {
        let (mut changes, mut surveys, mut known) =
            (self.manager.changes(), self.gpus.surveys.clone(), None);
        loop {
            tokio::select! {
                Ok(()) = surveys.changed() => self.manager.offer(facts::own_devices(&self.gpus.latest())),
                _ = changes.changed() => {}
                () = tokio::time::sleep(LOOK_EVERY) => {}
            }
            self.readiness.check(false);
            self.reporter.look_at_facts();
            let resources = self.manager.plugin_resources();
            if known.replace(resources.clone()).as_ref() != Some(&resources) {
                let _ = store::write(&self.state_dir, &Resources(resources));
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    /// From the local copy, so that it works while the gateway cannot be reached.
    fn adopt(self: &Arc<Self>) {
        let mut found: BTreeMap<RunId, (RunDir, Option<Process>)> =
            RunDir::all_in(&self.state_dir).map(|dir| (dir.id, (dir, None))).collect();
        let own = processes::supervisors()
            .into_iter()
            .filter(|(dir, _)| dir.path == RunDir::of(&self.state_dir, dir.id).path);
        found.extend(own.map(|(dir, supervisor)| (dir.id, (dir, Some(supervisor)))));
        for (dir, supervisor) in found.into_values() {
            let checkpoint: Option<Checkpoint> = store::read(&dir.path);
            match &checkpoint {
                Some(Checkpoint { order, allocations }) => {
                    admit::restore(self, order, allocations.clone())
                }
                None => {
                    tracing::warn!(run = %dir.id, "its checkpoint is damaged; nothing starts until the ledger's copy is here")
                }
            }
            let recorded = || store::read::<Record>(&dir.path).map(|record| record.supervisor);
            let supervisor = supervisor.or_else(recorded).unwrap_or(Process(String::new()));
            self.take_on(dir, checkpoint.map(|checkpoint| checkpoint.order), Some(supervisor));
        }
    }

    fn take_on(
        self: &Arc<Self>,
        dir: RunDir,
        order: Option<DesiredRun>,
        supervisor: Option<Process>,
    ) {
        let phase = if supervisor.is_some() { Phase::Live } else { Phase::Ordered };
        let run = Run {
            phase,
            dir,
            order: order.map(Arc::new),
            overrun: None,
            stir: Arc::default(),
            watch: None,
        };
        self.work.send_modify(|work| drop(work.runs.insert(run.dir.id, run.clone())));
        tokio::spawn(tend::tend(self.clone(), run, supervisor));
    }

    pub(crate) fn change_run(&self, id: RunId, change: impl FnOnce(&mut Run)) {
        self.work.send_modify(|work| work.runs.get_mut(&id).map(change).unwrap_or_default());
    }

    /// Every device that the ledger has booked is marked before any new pod can be given one.
    fn take_orders(self: &Arc<Self>, orders: DesiredState) {
        for order in &orders.runs {
            let known = self.work.borrow().runs.get(&order.id).cloned();
            if known.as_ref().is_some_and(|run| run.order.is_some() || run.phase == Phase::Over) {
                // A resize changes its share of its cards. Only a ledger that has been restored
                // can name other cards, and the run does not move to those.
                let ids =
                    |own: &DesiredRun| Vec::from_iter(own.cards.iter().map(|card| card.id.clone()));
                self.change_run(order.id, |run| {
                    run.order
                        .iter_mut()
                        .filter(|own| ids(own) == ids(order))
                        .for_each(|own| Arc::make_mut(own).cards.clone_from(&order.cards));
                });
                continue;
            }
            admit::restore(self, order, order.checkpoint.clone());
            if let Some(run) = known {
                let _ = store::write(
                    &run.dir.path,
                    &Checkpoint { order: order.clone(), allocations: order.checkpoint.clone() },
                );
                self.change_run(order.id, |run| run.order = Some(Arc::new(order.clone())));
                continue;
            }
            // An earlier agent may have started it from another folder.
            let started = order.has_started.then(|| {
                let found =
                    processes::supervisors().into_iter().find(|(dir, _)| dir.id == order.id);
                found.unwrap_or_else(|| {
                    (RunDir::of(&self.state_dir, order.id), Process(String::new()))
                })
            });
            let (dir, supervisor) = started.unzip();
            self.take_on(
                dir.unwrap_or_else(|| RunDir::of(&self.state_dir, order.id)),
                Some(order.clone()),
                supervisor,
            );
        }
        self.work.send_modify(|work| {
            self.manager.keep_only(&work.runs.keys().copied().collect());
            work.runs.values().for_each(|run| run.stir.notify_one());
            work.orders = Some(Arc::new(orders));
        });
    }
}
