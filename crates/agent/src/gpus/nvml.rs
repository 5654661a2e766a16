//! NVIDIA's cards, as its management library shows them.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Instant;

use berth_model::names;
use berth_model::node_info::{CardMetrics, DeviceInfo, Health, is_device_id};
use berth_settings::AgentSettings;
use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError};
use nvml_wrapper::enums::device::{SampleValue, UsedGpuMemory};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::{Device, EventSet, Nvml};

use super::faults::{CONTAINED_ECC_ERROR, Faults, RecoveryAction};
use super::files::{self, DeviceFile};
use super::{GpuProcess, GpuSample, driver};
use crate::host;

const NVLINKS_MAX: u32 = 18;
const EVENTS_AT_ONCE: usize = 256;
const RECOVERY_ACTION_FIELD: FieldId = FieldId(230);

struct Card<'n> {
    device: Device<'n>,
    /// The links here are by PCI address, not yet by id.
    info: DeviceInfo,
    address: String,
    events: Option<EventSet<'n>>,
    /// `None` unless MIG is on.
    instances: Option<Vec<Instance>>,
    /// The number in the name of the card's device file, which need not be NVML's index.
    minor: Option<u32>,
    has_unified_memory: bool,
    last_contained_error: Option<Instant>,
    /// The driver's time of the newest sample of its processes' use.
    last_process_sample: u64,
}

/// A MIG instance.
struct Instance {
    resource: String,
    info: DeviceInfo,
    gpu_instance: Option<u32>,
    files: Option<Vec<DeviceFile>>,
}

pub struct NvidiaCards<'n> {
    nvml: &'n Nvml,
    settings: &'n AgentSettings,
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

pub fn watch_xids<'n>(nvml: &'n Nvml, device: &Device<'n>) -> anyhow::Result<EventSet<'n>> {
    Ok(device.register_events(EventTypes::CRITICAL_XID_ERROR, nvml.create_event_set()?)?)
}

impl<'n> NvidiaCards<'n> {
    pub fn new(nvml: &'n Nvml, settings: &'n AgentSettings) -> Self {
        Self { nvml, settings, cards: Vec::new() }
    }

    pub fn limit_memory(&self, id: &str, cgroup: &Path, bytes: u64) -> bool {
        let card = self.cards.iter().find(|card| card.info.id == id);
        card.is_some_and(|card| berth_fence::nvml::limit_memory(&card.device, cgroup, bytes))
    }

    fn find_cards(&mut self) {
        let count = self.nvml.device_count().unwrap_or(0);
        for device in (0..count).filter_map(|index| self.nvml.device_by_index(index).ok()) {
            let Some(id) = device.uuid().ok().filter(|id| is_device_id(id)) else { continue };
            match self.cards.iter_mut().find(|card| card.info.id == id) {
                Some(card) => card.device = device,
                None => self.cards.push(Card::new(self.nvml, self.settings, device, id)),
            }
        }
    }

    pub fn sample(&mut self, faults: &mut Faults) -> GpuSample {
        self.find_cards();
        let ids: BTreeMap<String, String> =
            self.cards.iter().map(|card| (card.address.clone(), card.info.id.clone())).collect();
        let mut sample = GpuSample {
            has_memory_limits: berth_fence::nvml::has_memory_limits(self.nvml),
            ..GpuSample::default()
        };
        let mut processes = Vec::new();
        for card in &mut self.cards {
            card.find_instances(&self.settings.host_root);
            let of_card = card.check(self.nvml, faults);
            let id = &card.info.id;
            let health = |gpu_instance| {
                faults.cause(id, gpu_instance).map_or(of_card.clone(), Health::Failed)
            };
            if let Some(minor) = card.minor {
                let device_dir = driver::device_dir(&self.settings.host_root);
                sample.files.insert(id.clone(), vec![files::of_card(&device_dir, minor)]);
            }
            for Instance { resource, info, gpu_instance, files } in card.instances.iter().flatten()
            {
                sample.files.extend(files.clone().map(|files| (info.id.clone(), files)));
                let info = DeviceInfo { health: health(*gpu_instance), ..info.clone() };
                sample.devices.entry(resource.clone()).or_default().push(info);
            }
            if card.instances.is_none() {
                // A link to a switch reaches every card alike, so such a link is left out.
                let links = card.info.links.iter();
                let links =
                    links.filter_map(|(peer, links)| Some((ids.get(peer)?.clone(), *links)));
                let info = DeviceInfo {
                    links: links.collect(),
                    health: health(None),
                    ..card.info.clone()
                };
                sample.devices.entry(names::GPU.to_owned()).or_default().push(info);
            }
            sample.contained_errors.extend(card.last_contained_error.map(|at| (id.clone(), at)));
            let on_card = card.processes();
            sample.metrics.push(card.metrics(&on_card));
            processes.extend(on_card);
            sample.codec_percents.insert(card.info.id.clone(), card.codec_percent());
            if card.has_unified_memory {
                sample.unified_memory_mib += card.info.memory_mib;
            }
        }
        GpuSample { processes: Some(processes), ..sample }
    }
}

fn describe(device: &Device, id: String) -> DeviceInfo {
    let memory_mib = device.memory_info().map_or(0, |memory| mib(memory.total) as u32);
    DeviceInfo {
        id,
        model: berth_model::text::sanitize(&device.name().unwrap_or_default()),
        memory_mib,
        ..DeviceInfo::default()
    }
}

impl<'n> Card<'n> {
    fn new(nvml: &'n Nvml, settings: &AgentSettings, device: Device<'n>, id: String) -> Self {
        let address = device.pci_info().map(|pci| pci_address(&pci)).unwrap_or_default();
        let by_sysfs = || {
            let path = settings.host_root.join(format!("sys/bus/pci/devices/{address}/numa_node"));
            std::fs::read_to_string(path).ok()?.trim().parse().ok()
        };
        let mut info = DeviceInfo {
            numa: by_sysfs().or_else(|| device.numa_node_id().ok()),
            ..describe(&device, id)
        };
        let has_unified_memory = matches!(device.memory_info(), Err(NvmlError::NotSupported));
        if has_unified_memory {
            info.memory_mib =
                host::unified_memory_mib(settings) / nvml.device_count().unwrap_or(1).max(1);
        }
        for link in (0..NVLINKS_MAX)
            .map(|index| device.link_wrapper_for(index))
            .filter(|link| link.is_active().unwrap_or(false))
        {
            if let Ok(peer) = link.remote_pci_info() {
                *info.links.entry(pci_address(&peer)).or_default() += 1;
            }
        }
        let events = watch_xids(nvml, &device).inspect_err(|error| {
            tracing::warn!("the Xid errors of card {} will not be seen: {error:#}", info.id);
        });
        Self {
            minor: device.minor_number().ok(),
            events: events.ok(),
            device,
            info,
            address,
            instances: None,
            has_unified_memory,
            last_contained_error: None,
            last_process_sample: 0,
        }
    }

    fn recovery_action(&self) -> Option<RecoveryAction> {
        let field = self.device.field_values_for(&[RECOVERY_ACTION_FIELD]).ok()?.pop()?.ok()?;
        match field.value.ok()? {
            SampleValue::U32(number) => Some(RecoveryAction::numbered(number.into())),
            SampleValue::U64(number) => Some(RecoveryAction::numbered(number)),
            _ => None,
        }
    }

    /// Records the card's new Xids. Gives the whole card's health, apart from those.
    fn check(&mut self, nvml: &Nvml, faults: &mut Faults) -> Health {
        let next_xid = || berth_fence::nvml::next_xid(nvml, self.events.as_ref()?);
        let events: Vec<_> = std::iter::from_fn(next_xid).take(EVENTS_AT_ONCE).collect();
        let recovery = self.recovery_action();
        for event in events {
            faults.record(&self.info.id, &event, recovery);
            if event.xid == CONTAINED_ECC_ERROR {
                self.last_contained_error = Some(Instant::now());
            }
        }
        faults.expire(&self.info.id, recovery);
        if let Err(error @ (NvmlError::GpuLost | NvmlError::ResetRequired | NvmlError::Unknown)) =
            self.device.memory_info()
        {
            return Health::Failed(format!("it does not answer ({error})"));
        }
        match recovery {
            Some(RecoveryAction::Needed(action)) => {
                Health::Failed(format!("its driver asks for {action}"))
            }
            Some(RecoveryAction::DrainAndReset) => {
                Health::Degraded("its driver asks for a reset once its work has ended".into())
            }
            // The count of ECC errors includes the contained ones, after which a card is sound.
            Some(RecoveryAction::Nothing) => Health::Healthy,
            None => {
                let count =
                    self.device.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile);
                let cause = "it has had uncorrected ECC errors since it was last reset";
                if count.is_ok_and(|count| count > 0) {
                    Health::Failed(cause.into())
                } else {
                    Health::Healthy
                }
            }
        }
    }

    /// A process that both computes and draws is in both of NVML's lists, with the same figure.
    fn processes(&mut self) -> Vec<GpuProcess> {
        let lists =
            [self.device.running_compute_processes(), self.device.running_graphics_processes()];
        let mut by_pid = BTreeMap::new();
        for process in lists.into_iter().flatten().flatten() {
            if let UsedGpuMemory::Used(bytes) = process.used_gpu_memory {
                by_pid.entry(process.pid).or_insert(mib(bytes));
            }
        }
        let busy = if by_pid.is_empty() { None } else { self.busy_percent_by_pid() };
        let process = |(pid, memory_mib)| GpuProcess {
            card: self.info.id.clone(),
            pid,
            memory_mib,
            busy_percent: busy.as_ref().map(|busy| busy.get(&pid).copied().unwrap_or(0)),
        };
        by_pid.into_iter().map(process).collect()
    }

    /// Since the last call. The driver lists no process that has done nothing.
    fn busy_percent_by_pid(&mut self) -> Option<BTreeMap<u32, u32>> {
        let mut by_pid = BTreeMap::<u32, u32>::new();
        for sample in self.device.process_utilization_stats(self.last_process_sample).ok()? {
            self.last_process_sample = self.last_process_sample.max(sample.timestamp);
            let busy = by_pid.entry(sample.pid).or_default();
            *busy = (*busy).max(sample.sm_util).max(sample.enc_util).max(sample.dec_util);
        }
        Some(by_pid)
    }

    fn codec_percent(&self) -> u32 {
        let codecs = [self.device.encoder_utilization(), self.device.decoder_utilization()];
        codecs.into_iter().flatten().map(|codec| codec.utilization).max().unwrap_or(0)
    }

    fn metrics(&self, processes: &[GpuProcess]) -> CardMetrics {
        let of_processes = processes.iter().map(|process| process.memory_mib).sum();
        let used = self.device.memory_info().ok().map(|memory| mib(memory.used));
        CardMetrics {
            id: self.info.id.clone(),
            busy_percent: self.device.utilization_rates().ok().map(|rates| rates.gpu),
            used_memory_mib: used.or(self.has_unified_memory.then_some(of_processes)),
            memory_mib: self.info.memory_mib,
        }
    }

    /// Resources are named as by NVIDIA's plugin, such as `nvidia.com/mig-1g.10gb`.
    fn find_instances(&mut self, host_root: &Path) {
        let Ok(mode) = self.device.mig_mode() else { return };
        let instance = |index| {
            let instance = self.device.mig_device_by_index(index).ok()?;
            let id = instance.uuid().ok().filter(|id| is_device_id(id))?;
            let ids = berth_fence::nvml::mig_instance_ids(&instance);
            let files = self.minor.zip(ids).and_then(|(minor, ids)| {
                let mut needed = files::of_instance(host_root, minor, ids)?;
                needed.push(files::of_card(&driver::device_dir(host_root), minor));
                Some(needed)
            });
            let info = DeviceInfo { numa: self.info.numa, ..describe(&instance, id) };
            let profile = info.model.rsplit_once("MIG ")?.1.replace(['+', ','], ".");
            let resource = format!("{}{profile}", names::MIG_PREFIX);
            berth_manifest::check_key("", &resource).ok()?;
            Some(Instance { resource, info, gpu_instance: ids.map(|ids| ids.0), files })
        };
        self.instances = (mode.current != 0).then(|| {
            (0..self.device.mig_device_count().unwrap_or(0)).filter_map(instance).collect()
        });
    }
}
