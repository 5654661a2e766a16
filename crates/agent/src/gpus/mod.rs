//! The node's GPUs, found without a plugin.

pub mod amd;
pub mod driver;
mod faults;
pub mod files;
pub mod nvml;
mod sampler;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use berth_model::names;
use berth_model::node_info::{CardMetrics, DeviceInfo, Health};
use berth_model::run::{DesiredRun, DesiredState};
use berth_settings::{AgentSettings, FakeGpus};
use tokio::sync::{oneshot, watch};

pub use self::faults::Faults;
use self::files::DeviceFiles;
use self::sampler::{Request, Sampler};

/// A driver can hang on a card that has failed.
const DRIVER_TIMEOUT: Duration = Duration::from_secs(20);

/// Whether the resource is a card of NVIDIA's, a share of one, or a MIG instance.
pub fn is_nvidia(resource: &str) -> bool {
    resource.starts_with("nvidia.com/")
}

/// The node's GPUs at one moment.
#[derive(Clone, Debug, Default)]
pub struct GpuSample {
    /// By resource: cards, and MIG instances.
    pub devices: BTreeMap<String, Vec<DeviceInfo>>,
    pub files: DeviceFiles,
    /// Where the files of fake cards are.
    pub fake_dir: Option<PathBuf>,
    pub metrics: Vec<CardMetrics>,
    /// By card, how busy its video encoder or decoder is. The figure in `metrics` counts only kernels.
    pub codec_percents: BTreeMap<String, u32>,
    /// `None` if no driver reports processes.
    pub processes: Option<Vec<GpuProcess>>,
    /// By card, when it last ended a program for a contained ECC error.
    pub contained_errors: BTreeMap<String, Instant>,
    /// How much of the cards' memory is the machine's own.
    pub unified_memory_mib: u32,
    /// Whether the driver has the calls that limit a cgroup's memory.
    pub has_memory_limits: bool,
}

impl GpuSample {
    pub fn cards(&self) -> &[DeviceInfo] {
        self.devices.get(names::GPU).map_or(&[], Vec::as_slice)
    }

    pub fn amd_cards(&self) -> &[DeviceInfo] {
        self.devices.get(names::AMD_GPU).map_or(&[], Vec::as_slice)
    }

    /// Gives whether any card was healthy.
    fn mark_unreachable(&mut self) -> bool {
        let healthy = self.devices.values_mut().flatten().filter(|device| device.is_healthy());
        let mut has_changed = false;
        for device in healthy {
            device.health = Health::Unreachable;
            has_changed = true;
        }
        has_changed
    }
}

/// A plugin that slices a card in time calls each slice `UUID::N`.
pub fn card_of(device_id: &str) -> &str {
    device_id.split("::").next().unwrap_or_default()
}

#[derive(Clone, Debug)]
pub struct GpuProcess {
    pub card: String,
    pub pid: u32,
    pub memory_mib: u64,
    /// `None` if the driver does not say.
    pub busy_percent: Option<u32>,
}

pub struct Gpus {
    pub samples: watch::Receiver<Arc<GpuSample>>,
    requests: mpsc::Sender<Request>,
}

impl Gpus {
    /// Returns after the first sample.
    pub async fn start(settings: &AgentSettings, state_dir: &Path) -> Self {
        let mut first = settings.fake_gpus.as_ref().map(fake).unwrap_or_default();
        if settings.fake_gpus.is_some() && settings.kubelet_dir.is_none() && crate::host::is_root()
        {
            match files::make_fake(&Vec::from_iter(first.cards().iter().map(|card| &*card.id))) {
                Ok((dir, files)) => {
                    first.fake_dir = Some(dir);
                    first.files = files;
                }
                Err(error) => tracing::info!("the pretend cards have no device files: {error}"),
            }
        }
        let (sender, samples) = watch::channel(Arc::new(first));
        let (requests, incoming) = mpsc::channel();
        if settings.fake_gpus.is_none() {
            tokio::spawn(detect_hang(sender.clone()));
            let faults = Faults::load(settings, state_dir);
            let sampler = Sampler::new(settings.clone(), faults, sender, incoming);
            std::thread::spawn(move || sampler.run());
        } else {
            drop(incoming);
        }
        let gpus = Self { samples, requests };
        gpus.sample_now().await;
        gpus
    }

    pub async fn sample_now(&self) {
        let (done, answer) = oneshot::channel();
        if self.requests.send(Request::Sample(done)).is_ok() {
            let _ = tokio::time::timeout(DRIVER_TIMEOUT, answer).await;
        }
    }

    /// While the node is cordoned and no pod has a card, the cards are left alone, and reported as
    /// they last were.
    pub fn follow(&self, desired: &DesiredState) {
        let has_devices =
            |run: &DesiredRun| !run.cards.is_empty() || !run.recorded_devices.is_empty();
        let is_cordoned = desired.is_cordoned;
        let is_drained = is_cordoned && !desired.runs.iter().any(has_devices);
        let _ = self.requests.send(Request::SetNodeState { is_cordoned, is_drained });
    }

    /// Gives whether the driver now limits the cgroup's memory on the card.
    pub async fn limit_memory(&self, card: &str, cgroup: &Path, bytes: u64) -> bool {
        let (is_set, answer) = oneshot::channel();
        let request =
            Request::LimitMemory { card: card.into(), cgroup: cgroup.into(), bytes, is_set };
        let _ = self.requests.send(request);
        tokio::time::timeout(DRIVER_TIMEOUT, answer).await == Ok(Ok(true))
    }

    pub fn latest(&self) -> Arc<GpuSample> {
        self.samples.borrow().clone()
    }
}

/// Marks the cards unreachable while the driver does not answer, so that they get no new pods.
async fn detect_hang(samples: watch::Sender<Arc<GpuSample>>) {
    let mut changes = samples.subscribe();
    loop {
        if tokio::time::timeout(DRIVER_TIMEOUT, changes.changed()).await.is_err() {
            samples.send_if_modified(|sample| Arc::make_mut(sample).mark_unreachable());
        }
    }
}

fn fake(FakeGpus { count, model, memory_mib }: &FakeGpus) -> GpuSample {
    let card = |number| DeviceInfo {
        id: format!("fake-gpu-{number}"),
        model: model.clone(),
        memory_mib: *memory_mib,
        ..DeviceInfo::default()
    };
    let cards: Vec<DeviceInfo> = (0..*count).map(card).collect();
    let card_metrics = |card: &DeviceInfo| CardMetrics {
        id: card.id.clone(),
        memory_mib: card.memory_mib,
        ..CardMetrics::default()
    };
    GpuSample {
        metrics: cards.iter().map(card_metrics).collect(),
        devices: [(names::GPU.to_owned(), cards)].into(),
        ..GpuSample::default()
    }
}
