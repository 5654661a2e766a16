//! The node's GPUs, found without a plugin.

pub mod files;
mod nvml;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use berth_model::names;
use berth_model::node_info::{CardMetrics, DeviceInfo, Health};
use berth_settings::{AgentSettings, FakeGpus};
use tokio::sync::watch;

use self::files::DeviceFiles;

const SAMPLE_INTERVAL: Duration = Duration::from_secs(2);
/// A driver can hang on a card that has failed.
const DRIVER_TIMEOUT: Duration = Duration::from_secs(20);

/// The node's GPUs at one moment.
#[derive(Clone, Debug, Default)]
pub struct GpuSample {
    /// By resource: cards, and MIG instances.
    pub devices: BTreeMap<String, Vec<DeviceInfo>>,
    pub files: DeviceFiles,
    /// Where the files of fake cards are.
    pub fake_dir: Option<PathBuf>,
    pub metrics: Vec<CardMetrics>,
    /// `None` if no driver reports processes.
    pub processes: Option<Vec<GpuProcess>>,
}

impl GpuSample {
    pub fn cards(&self) -> &[DeviceInfo] {
        self.devices.get(names::GPU).map_or(&[], Vec::as_slice)
    }
}

#[derive(Clone, Debug)]
pub struct GpuProcess {
    pub card: String,
    pub pid: u32,
    pub memory_mib: u64,
}

pub struct Gpus {
    pub samples: watch::Receiver<Arc<GpuSample>>,
    requests: mpsc::Sender<tokio::sync::oneshot::Sender<()>>,
}

impl Gpus {
    /// Returns after the first sample.
    pub async fn start(settings: &AgentSettings) -> Self {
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
            let library = settings.nvml_library.clone();
            let cooldown = settings.gpu_fault_cooldown;
            tokio::spawn(detect_hang(sender.clone()));
            std::thread::spawn(move || nvml::run_sampler(&library, cooldown, &sender, &incoming));
        } else {
            drop(incoming);
        }
        let gpus = Self { samples, requests };
        gpus.sample_now().await;
        gpus
    }

    pub async fn sample_now(&self) {
        let (done, answer) = tokio::sync::oneshot::channel();
        if self.requests.send(done).is_ok() {
            let _ = tokio::time::timeout(DRIVER_TIMEOUT, answer).await;
        }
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
            samples.send_if_modified(|sample| {
                let devices = Arc::make_mut(sample).devices.values_mut().flatten();
                let mut has_changed = false;
                for device in devices.filter(|device| device.is_healthy()) {
                    device.health = Health::Unreachable;
                    has_changed = true;
                }
                has_changed
            });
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
