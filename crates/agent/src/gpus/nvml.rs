//! NVIDIA's management library, which is loaded at run time. NVML's calls block, so they are made on
//! a dedicated thread.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use berth_model::names;
use berth_model::node_info::{CardMetrics, DeviceInfo, Health};
use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError};
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, EventSet, Nvml};
use tokio::sync::{oneshot, watch};

use super::files::{self, DeviceFiles};
use super::{GpuProcess, GpuSample, SAMPLE_INTERVAL};

const LOAD_RETRY_INTERVAL: Duration = Duration::from_secs(30);
const NVLINKS_MAX: u32 = 18;
const EVENTS_AT_ONCE: usize = 256;
/// Faults of a program, such as a bad address, which say nothing against the card.
const APPLICATION_XIDS: [u64; 6] = [13, 31, 43, 45, 68, 109];

/// Samples at a steady pace and on request, until the channel of requests closes.
pub fn run_sampler(
    library: &Path,
    fault_cooldown: Duration,
    samples: &watch::Sender<Arc<GpuSample>>,
    incoming: &mpsc::Receiver<oneshot::Sender<()>>,
) {
    // A request is answered by dropping its sender.
    let wait = |pause| match incoming.recv_timeout(pause) {
        Err(mpsc::RecvTimeoutError::Disconnected) => None,
        request => Some(request.ok()),
    };
    let mut request = None;
    let mut has_logged = false;
    let nvml = loop {
        match Nvml::builder().lib_path(library.as_os_str()).init() {
            Ok(nvml) => break nvml,
            Err(_) if std::mem::replace(&mut has_logged, true) => {}
            Err(error) => tracing::info!("there are no NVIDIA GPUs to be found: {error}"),
        }
        drop(request);
        let Some(next) = wait(LOAD_RETRY_INTERVAL) else { return };
        request = next;
    };
    let mut sampler = Sampler { nvml: &nvml, fault_cooldown, cards: Vec::new() };
    loop {
        samples.send_replace(Arc::new(sampler.sample()));
        drop(request);
        let Some(next) = wait(SAMPLE_INTERVAL) else { return };
        request = next;
    }
}

struct Card<'n> {
    device: Device<'n>,
    /// The links here are by PCI address, not yet by id.
    info: DeviceInfo,
    address: String,
    events: Option<EventSet<'n>>,
    last_xid: Option<(String, Instant)>,
    /// The card's MIG instances, each with its resource. `None` unless MIG is on.
    instances: Option<Vec<(String, DeviceInfo)>>,
    /// The number in the name of the card's device file, which need not be NVML's index.
    minor: Option<u32>,
    instance_files: DeviceFiles,
}

struct Sampler<'n> {
    nvml: &'n Nvml,
    fault_cooldown: Duration,
    /// Every card ever seen, so that a card that drops out is known to have failed.
    cards: Vec<Card<'n>>,
}

fn mib(bytes: u64) -> u64 {
    bytes >> 20
}

/// The address in Linux's spelling, which has a shorter domain than NVML's.
fn pci_address(info: &nvml_wrapper::struct_wrappers::device::PciInfo) -> String {
    format!("{:04x}:{:02x}:{:02x}.0", info.domain, info.bus, info.device)
}

impl<'n> Sampler<'n> {
    fn sample(&mut self) -> GpuSample {
        for device in (0..self.nvml.device_count().unwrap_or(0))
            .filter_map(|index| self.nvml.device_by_index(index).ok())
        {
            let Some(id) = device.uuid().ok().filter(|id| berth_model::node_info::is_device_id(id))
            else {
                continue;
            };
            match self.cards.iter_mut().find(|card| card.info.id == id) {
                Some(card) => card.device = device,
                None => self.cards.push(Card::new(self.nvml, device, id)),
            }
        }
        let ids: BTreeMap<String, String> =
            self.cards.iter().map(|card| (card.address.clone(), card.info.id.clone())).collect();
        let mut sample = GpuSample::default();
        let mut processes = Vec::new();
        for card in &mut self.cards {
            let health = card.health(self.fault_cooldown);
            let id = card.info.id.clone();
            card.find_instances();
            if let Some(minor) = card.minor {
                sample.files.insert(id.clone(), vec![files::of_card(minor)]);
            }
            sample.files.extend(card.instance_files.clone());
            // A link to a switch reaches every card alike, so such a link is left out.
            let links = card
                .info
                .links
                .iter()
                .filter_map(|(peer, links)| Some((ids.get(peer)?.clone(), *links)));
            let whole = || {
                vec![(
                    names::GPU.to_owned(),
                    DeviceInfo { links: links.collect(), ..card.info.clone() },
                )]
            };
            for (resource, info) in card.instances.clone().unwrap_or_else(whole) {
                sample
                    .devices
                    .entry(resource)
                    .or_default()
                    .push(DeviceInfo { health: health.clone(), ..info });
            }
            sample.metrics.push(CardMetrics {
                id: id.clone(),
                busy_percent: card.device.utilization_rates().ok().map(|rates| rates.gpu),
                used_memory_mib: card.device.memory_info().ok().map(|memory| mib(memory.used)),
                memory_mib: card.info.memory_mib,
            });
            for process in card.device.running_compute_processes().unwrap_or_default() {
                let UsedGpuMemory::Used(bytes) = process.used_gpu_memory else { continue };
                processes.push(GpuProcess {
                    card: id.clone(),
                    pid: process.pid,
                    memory_mib: mib(bytes),
                });
            }
        }
        GpuSample { processes: Some(processes), ..sample }
    }
}

fn describe(device: &Device, id: String) -> DeviceInfo {
    let memory_mib = device.memory_info().map_or(0, |memory| mib(memory.total) as u32);
    DeviceInfo {
        id,
        model: berth_model::run::sanitize(&device.name().unwrap_or_default()),
        memory_mib,
        ..DeviceInfo::default()
    }
}

impl<'n> Card<'n> {
    fn new(nvml: &'n Nvml, device: Device<'n>, id: String) -> Self {
        let address = device.pci_info().map(|pci| pci_address(&pci)).unwrap_or_default();
        let by_sysfs = || {
            std::fs::read_to_string(format!("/sys/bus/pci/devices/{address}/numa_node"))
                .ok()?
                .trim()
                .parse()
                .ok()
        };
        let mut info = DeviceInfo {
            numa: by_sysfs().or_else(|| device.numa_node_id().ok()),
            ..describe(&device, id)
        };
        for link in (0..NVLINKS_MAX)
            .map(|index| device.link_wrapper_for(index))
            .filter(|link| link.is_active().unwrap_or(false))
        {
            if let Ok(peer) = link.remote_pci_info() {
                *info.links.entry(pci_address(&peer)).or_default() += 1;
            }
        }
        let events = nvml
            .create_event_set()
            .ok()
            .and_then(|set| device.register_events(EventTypes::CRITICAL_XID_ERROR, set).ok());
        Self {
            minor: device.minor_number().ok(),
            device,
            info,
            address,
            events,
            last_xid: None,
            instances: None,
            instance_files: DeviceFiles::new(),
        }
    }

    /// Nothing says when a card has recovered from an Xid, so the card is healthy again once it has
    /// reported none for `fault_cooldown`.
    fn health(&mut self, fault_cooldown: Duration) -> Health {
        for event in std::iter::from_fn(|| self.events.as_ref()?.wait(0).ok()).take(EVENTS_AT_ONCE)
        {
            match event.event_data {
                Some(XidError::Value(xid)) if APPLICATION_XIDS.contains(&xid) => {}
                Some(XidError::Value(xid)) => {
                    self.last_xid = Some((format!("Xid {xid}"), Instant::now()))
                }
                _ => self.last_xid = Some(("an unknown Xid".to_owned(), Instant::now())),
            }
        }
        if let Err(error @ (NvmlError::GpuLost | NvmlError::ResetRequired | NvmlError::Unknown)) =
            self.device.memory_info()
        {
            return Health::Failed(format!("it does not answer ({error})"));
        }
        match (
            self.device.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile),
            &self.last_xid,
        ) {
            (Ok(1..), _) => {
                Health::Failed("it has had uncorrected ECC errors since it was last reset".into())
            }
            (_, Some((xid, reported_at))) if reported_at.elapsed() < fault_cooldown => {
                Health::Failed(format!("it reported {xid}"))
            }
            _ => Health::Healthy,
        }
    }

    /// Resources are named as by NVIDIA's plugin, such as `nvidia.com/mig-1g.10gb`.
    fn find_instances(&mut self) {
        let Ok(mode) = self.device.mig_mode() else { return };
        let mut instance_files = DeviceFiles::new();
        let instance = |index| {
            let instance = self.device.mig_device_by_index(index).ok()?;
            let id = instance.uuid().ok().filter(|id| berth_model::node_info::is_device_id(id))?;
            if let Some((minor, ids)) = self.minor.zip(berth_fence::mig_instance_ids(&instance))
                && let Some(mut needed) = files::of_instance(minor, ids)
            {
                needed.push(files::of_card(minor));
                instance_files.insert(id.clone(), needed);
            }
            let info = DeviceInfo { numa: self.info.numa, ..describe(&instance, id) };
            let profile = info.model.rsplit_once("MIG ")?.1.replace(['+', ','], ".");
            let resource = format!("nvidia.com/mig-{profile}");
            berth_manifest::check_key("", &resource).ok().map(|()| (resource, info))
        };
        self.instances = (mode.current != 0).then(|| {
            (0..self.device.mig_device_count().unwrap_or(0)).filter_map(instance).collect()
        });
        self.instance_files = instance_files;
    }
}
