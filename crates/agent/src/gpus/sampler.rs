//! The thread that samples the cards. It is the only user of NVML, whose calls block.

use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use berth_settings::AgentSettings;
use nvml_wrapper::Nvml;
use tokio::sync::{oneshot, watch};

use super::faults::Faults;
use super::nvml::NvidiaCards;
use super::{GpuSample, amd, driver};

const SAMPLE_INTERVAL: Duration = Duration::from_secs(2);
const LOAD_RETRY_INTERVAL: Duration = Duration::from_secs(30);

pub enum Request {
    /// Answered, after the next sample, by dropping the sender.
    Sample(oneshot::Sender<()>),
    SetNodeState {
        is_cordoned: bool,
        is_drained: bool,
    },
    LimitMemory {
        card: String,
        cgroup: PathBuf,
        bytes: u64,
        is_set: oneshot::Sender<bool>,
    },
}

pub struct Sampler {
    settings: AgentSettings,
    faults: Faults,
    samples: watch::Sender<Arc<GpuSample>>,
    requests: mpsc::Receiver<Request>,
    awaiting_sample: Option<oneshot::Sender<()>>,
    is_drained: bool,
    /// Stands while NVML is closed.
    last_of_nvidia: GpuSample,
}

impl Sampler {
    pub fn new(
        settings: AgentSettings,
        faults: Faults,
        samples: watch::Sender<Arc<GpuSample>>,
        requests: mpsc::Receiver<Request>,
    ) -> Self {
        let last_of_nvidia = GpuSample::default();
        Self {
            settings,
            faults,
            samples,
            requests,
            awaiting_sample: None,
            is_drained: false,
            last_of_nvidia,
        }
    }

    /// Returns once the channel of requests closes.
    pub fn run(mut self) -> Option<()> {
        let mut next_load = Instant::now();
        let mut last_error = String::new();
        loop {
            if !self.is_drained && Instant::now() >= next_load {
                match driver::load_nvml(&self.settings) {
                    Ok(nvml) => self.sample_until_drained(&nvml)?,
                    Err(error) => {
                        next_load = Instant::now() + LOAD_RETRY_INTERVAL;
                        if std::mem::replace(&mut last_error, error.to_string()) != last_error {
                            tracing::info!("there are no NVIDIA GPUs to be found: {error}");
                        }
                        self.last_of_nvidia.mark_unreachable();
                    }
                }
            }
            self.publish();
            self.wait(None)?;
        }
    }

    /// The driver refuses to reset a card that any program has open, so NVML is closed on a drained node.
    fn sample_until_drained(&mut self, nvml: &Nvml) -> Option<()> {
        if self.settings.kubelet_dir.is_none()
            && driver::lacks_uvm(&self.settings.host_root)
            && let Err(error) = driver::load_uvm()
        {
            tracing::warn!("there is no /dev/nvidia-uvm, so CUDA may fail in pods: {error:#}");
        }
        let settings = self.settings.clone();
        let mut cards = NvidiaCards::new(nvml, &settings);
        while !self.is_drained {
            self.last_of_nvidia = cards.sample(&mut self.faults);
            self.publish();
            self.wait(Some(&cards))?;
        }
        tracing::info!("the node is drained, so the agent lets go of its cards");
        self.faults.record_release();
        self.last_of_nvidia.metrics.clear();
        self.last_of_nvidia.processes = None;
        Some(())
    }

    fn publish(&mut self) {
        self.faults.save();
        let mut sample = self.last_of_nvidia.clone();
        amd::add_to(&mut sample, &self.settings.host_root);
        // A machine with no cards wakes none of the agent's tasks.
        if !(sample.devices.is_empty() && self.samples.borrow().devices.is_empty()) {
            self.samples.send_replace(Arc::new(sample));
        }
        self.awaiting_sample = None;
    }

    /// Answers requests until the next sample is due. `None` once the channel has closed.
    fn wait(&mut self, cards: Option<&NvidiaCards>) -> Option<()> {
        let due = Instant::now() + SAMPLE_INTERVAL;
        loop {
            match self.requests.recv_timeout(due.saturating_duration_since(Instant::now())) {
                Err(mpsc::RecvTimeoutError::Disconnected) => return None,
                Err(mpsc::RecvTimeoutError::Timeout) => return Some(()),
                Ok(Request::Sample(done)) => {
                    self.awaiting_sample = Some(done);
                    return Some(());
                }
                Ok(Request::SetNodeState { is_cordoned, is_drained }) => {
                    if !is_cordoned {
                        self.faults.assume_reset_if_released();
                    }
                    if std::mem::replace(&mut self.is_drained, is_drained) != is_drained {
                        return Some(());
                    }
                }
                Ok(Request::LimitMemory { card, cgroup, bytes, is_set }) => {
                    let _ = is_set
                        .send(cards.is_some_and(|cards| cards.limit_memory(&card, &cgroup, bytes)));
                }
            }
        }
    }
}
