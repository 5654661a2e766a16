//! NVIDIA's management library, which is loaded at run time. Its calls block, so it has a thread.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use berth_model::node_info::{CardMetrics, DeviceInfo, Health};
use berth_model::names;
use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError};
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, EventSet, Nvml};
use tokio::sync::{oneshot, watch};

use super::files::{self, DeviceFiles};
use super::{GpuProcess, SURVEY_EVERY, Survey};

const LOAD_EVERY: Duration = Duration::from_secs(30);
const NVLINKS_MAX: u32 = 18;
const EVENTS_AT_ONCE: usize = 256;
/// A program's own faults, such as a bad address, which say nothing against the card.
const APPLICATION_XIDS: [u64; 6] = [13, 31, 43, 45, 68, 109];

/// Surveys at a steady pace and when asked, until nobody can ask.
pub fn survey_for_ever(
    library: &Path,
    fault_hold: Duration,
    surveys: &watch::Sender<Arc<Survey>>,
    asked: &mpsc::Receiver<oneshot::Sender<()>>,
) {
    // Whoever asked is answered when their sender is dropped.
    let wait = |pause| match asked.recv_timeout(pause) {
        Err(mpsc::RecvTimeoutError::Disconnected) => None,
        asker => Some(asker.ok()),
    };
    let (mut asker, mut has_said) = (None, false);
    let nvml = loop {
        match Nvml::builder().lib_path(library.as_os_str()).init() {
            Ok(nvml) => break nvml,
            Err(_) if std::mem::replace(&mut has_said, true) => {}
            Err(error) => tracing::info!("there are no NVIDIA GPUs to be found: {error}"),
        }
        drop(asker);
        let Some(next) = wait(LOAD_EVERY) else { return };
        asker = next;
    };
    let mut surveyor = Surveyor { nvml: &nvml, fault_hold, cards: Vec::new() };
    loop {
        surveys.send_replace(Arc::new(surveyor.survey()));
        drop(asker);
        let Some(next) = wait(SURVEY_EVERY) else { return };
        asker = next;
    }
}

struct Card<'n> {
    device: Device<'n>,
    /// With its links by PCI address, not yet by id.
    facts: DeviceInfo,
    address: String,
    events: Option<EventSet<'n>>,
    last_xid: Option<(String, Instant)>,
    /// If it is split: each with its resource.
    instances: Option<Vec<(String, DeviceInfo)>>,
    /// In the name of its device file. It need not be NVML's index.
    minor: Option<u32>,
    instance_files: DeviceFiles,
}

struct Surveyor<'n> {
    nvml: &'n Nvml,
    fault_hold: Duration,
    /// Every card ever seen, so that one that drops out is known to have failed.
    cards: Vec<Card<'n>>,
}

fn mib(bytes: u64) -> u64 {
    bytes >> 20
}

/// As Linux spells it, which has a shorter domain than NVML's.
fn pci_address(info: &nvml_wrapper::struct_wrappers::device::PciInfo) -> String {
    format!("{:04x}:{:02x}:{:02x}.0", info.domain, info.bus, info.device)
}

impl<'n> Surveyor<'n> {
    fn survey(&mut self) -> Survey {
        for device in (0..self.nvml.device_count().unwrap_or(0))
            .filter_map(|at| self.nvml.device_by_index(at).ok())
        {
            let Some(id) = device.uuid().ok().filter(|id| berth_model::node_info::is_device_id(id)) else {
                continue;
            };
            match self.cards.iter_mut().find(|card| card.facts.id == id) {
                Some(card) => card.device = device,
                None => self.cards.push(Card::new(self.nvml, device, id)),
            }
        }
        let ids: BTreeMap<String, String> =
            self.cards.iter().map(|card| (card.address.clone(), card.facts.id.clone())).collect();
        let (mut survey, mut processes) = (Survey::default(), Vec::new());
        for card in &mut self.cards {
            let (health, id) = (card.health(self.fault_hold), card.facts.id.clone());
            card.find_instances();
            survey.files.extend(card.minor.map(|minor| (id.clone(), vec![files::of_card(minor)])));
            survey.files.extend(card.instance_files.clone());
            // A link to a switch reaches every card alike, and so tells nothing.
            let links = card
                .facts
                .links
                .iter()
                .filter_map(|(peer, links)| Some((ids.get(peer)?.clone(), *links)));
            let whole = || {
                vec![(
                    names::GPU.to_owned(),
                    DeviceInfo { links: links.collect(), ..card.facts.clone() },
                )]
            };
            for (resource, facts) in card.instances.clone().unwrap_or_else(whole) {
                survey
                    .devices
                    .entry(resource)
                    .or_default()
                    .push(DeviceInfo { health: health.clone(), ..facts });
            }
            survey.loads.push(CardMetrics {
                id: id.clone(),
                busy_percent: card.device.utilization_rates().ok().map(|rates| rates.gpu),
                used_memory_mib: card.device.memory_info().ok().map(|memory| mib(memory.used)),
                memory_mib: card.facts.memory_mib,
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
        Survey { processes: Some(processes), ..survey }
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
        let address = device.pci_info().map(|info| pci_address(&info)).unwrap_or_default();
        let by_sysfs = || {
            std::fs::read_to_string(format!("/sys/bus/pci/devices/{address}/numa_node"))
                .ok()?
                .trim()
                .parse()
                .ok()
        };
        let mut facts = DeviceInfo {
            numa: by_sysfs().or_else(|| device.numa_node_id().ok()),
            ..describe(&device, id)
        };
        for link in (0..NVLINKS_MAX)
            .map(|at| device.link_wrapper_for(at))
            .filter(|link| link.is_active().unwrap_or(false))
        {
            link.remote_pci_info()
                .iter()
                .for_each(|peer| *facts.links.entry(pci_address(peer)).or_default() += 1);
        }
        let events = nvml
            .create_event_set()
            .ok()
            .and_then(|set| device.register_events(EventTypes::CRITICAL_XID_ERROR, set).ok());
        Self {
            minor: device.minor_number().ok(),
            device,
            facts,
            address,
            events,
            last_xid: None,
            instances: None,
            instance_files: DeviceFiles::new(),
        }
    }

    /// Nothing says when a card has recovered from an Xid, so it returns once it has been quiet.
    fn health(&mut self, fault_hold: Duration) -> Health {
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
            (_, Some((xid, at))) if at.elapsed() < fault_hold => {
                Health::Failed(format!("it reported {xid}"))
            }
            _ => Health::Healthy,
        }
    }

    /// Named as NVIDIA's plugin names them, such as `nvidia.com/mig-1g.10gb`.
    fn find_instances(&mut self) {
        let Ok(mode) = self.device.mig_mode() else { return };
        let mut instance_files = DeviceFiles::new();
        let instance = |at| {
            let instance = self.device.mig_device_by_index(at).ok()?;
            let id = instance.uuid().ok().filter(|id| berth_model::node_info::is_device_id(id))?;
            if let Some((minor, ids)) = self.minor.zip(berth_fence::mig_instance_ids(&instance))
                && let Some(mut needed) = files::of_instance(minor, ids)
            {
                needed.push(files::of_card(minor));
                instance_files.insert(id.clone(), needed);
            }
            let facts = DeviceInfo { numa: self.facts.numa, ..describe(&instance, id) };
            let profile = facts.model.rsplit_once("MIG ")?.1.replace(['+', ','], ".");
            let resource = format!("nvidia.com/mig-{profile}");
            berth_manifest::check_key("", &resource).ok().map(|()| (resource, facts))
        };
        self.instances = (mode.current != 0).then(|| {
            (0..self.device.mig_device_count().unwrap_or(0)).filter_map(instance).collect()
        });
        self.instance_files = instance_files;
    }
}
