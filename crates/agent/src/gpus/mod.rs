//! The node's GPUs, found without a plugin.

pub mod files;
mod nvml;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use berth_model::node_info::{CardMetrics, DeviceInfo, Health};
use berth_model::names;
use berth_settings::{AgentSettings, FakeGpus};
use tokio::sync::watch;

use self::files::DeviceFiles;

const SURVEY_EVERY: Duration = Duration::from_secs(2);
/// A driver can hang on a card that has failed.
const ANSWER_WITHIN: Duration = Duration::from_secs(20);

#[derive(Clone, Debug, Default)]
pub struct Survey {
    /// By resource: cards, and MIG instances.
    pub devices: BTreeMap<String, Vec<DeviceInfo>>,
    pub files: DeviceFiles,
    /// Where the files of pretend cards are.
    pub fake_dir: Option<PathBuf>,
    pub loads: Vec<CardMetrics>,
    /// `None` if no driver can tell.
    pub processes: Option<Vec<GpuProcess>>,
}

impl Survey {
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
    pub surveys: watch::Receiver<Arc<Survey>>,
    requests: mpsc::Sender<tokio::sync::oneshot::Sender<()>>,
}

impl Gpus {
    /// Returns after the first survey.
    pub async fn start(settings: &AgentSettings) -> Self {
        let mut first = settings.fake_gpus.as_ref().map(fake).unwrap_or_default();
        if settings.fake_gpus.is_some() && settings.kubelet_dir.is_none() && crate::host::is_root()
        {
            match files::make_fake(&Vec::from_iter(first.cards().iter().map(|card| &*card.id))) {
                Ok((dir, files)) => (first.fake_dir, first.files) = (Some(dir), files),
                Err(error) => tracing::info!("the pretend cards have no device files: {error}"),
            }
        }
        let (sender, surveys) = watch::channel(Arc::new(first));
        let (requests, asked) = mpsc::channel();
        if settings.fake_gpus.is_none() {
            let (library, hold) = (settings.nvml_library.clone(), settings.gpu_fault_hold);
            tokio::spawn(watch_for_a_hang(sender.clone()));
            std::thread::spawn(move || nvml::survey_for_ever(&library, hold, &sender, &asked));
        } else {
            drop(asked);
        }
        let gpus = Self { surveys, requests };
        gpus.survey_now().await;
        gpus
    }

    pub async fn survey_now(&self) {
        let (done, answer) = tokio::sync::oneshot::channel();
        if self.requests.send(done).is_ok() {
            let _ = tokio::time::timeout(ANSWER_WITHIN, answer).await;
        }
    }

    pub fn latest(&self) -> Arc<Survey> {
        self.surveys.borrow().clone()
    }
}

/// Until the driver answers again, its cards take no new pods.
async fn watch_for_a_hang(surveys: watch::Sender<Arc<Survey>>) {
    let mut heard = surveys.subscribe();
    loop {
        if tokio::time::timeout(ANSWER_WITHIN, heard.changed()).await.is_err() {
            surveys.send_if_modified(|survey| {
                let devices = Arc::make_mut(survey).devices.values_mut().flatten();
                let healthy = devices.filter(|device| device.is_healthy());
                healthy.map(|device| device.health = Health::Unreachable).count() > 0
            });
        }
    }
}

fn fake(FakeGpus { count, model, memory_mib }: &FakeGpus) -> Survey {
    let card = |number| DeviceInfo {
        id: format!("fake-gpu-{number}"),
        model: model.clone(),
        memory_mib: *memory_mib,
        ..DeviceInfo::default()
    };
    let cards: Vec<DeviceInfo> = (0..*count).map(card).collect();
    let load = |card: &DeviceInfo| CardMetrics {
        id: card.id.clone(),
        memory_mib: card.memory_mib,
        ..CardMetrics::default()
    };
    Survey {
        loads: cards.iter().map(load).collect(),
        devices: [(names::GPU.to_owned(), cards)].into(),
        ..Survey::default()
    }
}
