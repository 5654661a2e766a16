//! What each Xid error means for its card, and the errors that keep a card out of service.

use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use berth_fence::nvml::XidEvent;
use berth_settings::{AgentSettings, XidAction, XidActions};
use serde::{Deserialize, Serialize};

const FILE: &str = "gpu-faults";
/// An ECC error that ends only the program that met it, through no fault of that program's.
pub const CONTAINED_ECC_ERROR: u64 = 94;

/// The immediate action in NVIDIA's Xid catalogue, as of R610. `None` where that depends on details
/// that NVML does not give, or is not stated.
fn catalogued_action(xid: u64) -> Option<XidAction> {
    Some(match xid {
        // "Ignore". 45 and 154 only accompany other errors.
        14 | 37 | 38 | 43..=45 | 63 | 66 | 67 | 92 | 93 | 106..=108 | 121 | 137 | 141 => {
            XidAction::Ignore
        }
        147 | 148 | 152..=154 | 157 | 160 | 161 => XidAction::Ignore,
        // "Restart the application".
        8 | 11 | 13 | 25 | 31 | 32 | 39..=41 | 60 | 68..=72 | 75..=77 | 80 | 82..=86 => {
            XidAction::Ignore
        }
        88 | 89 | 94 | 96..=105 | 126..=135 | 139 => XidAction::Ignore,
        // The catalogue says to reset, but a program can cause this timeout, and NVIDIA's device
        // plugin ignores it. The driver's recovery action says when a reset is really due.
        109 => XidAction::Ignore,
        46 | 48 | 62 | 64 | 95 | 110 | 119 | 120 | 136 | 140 | 143 | 155 | 156 | 158 => {
            XidAction::Reset
        }
        79 | 151 => XidAction::Reboot,
        _ => return None,
    })
}

/// What the driver says a card needs. Drivers before R565 do not say.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RecoveryAction {
    Nothing,
    /// A reset, but only once the work that runs has ended.
    DrainAndReset,
    Needed(&'static str),
}

impl RecoveryAction {
    /// From an `nvmlDeviceGpuRecoveryAction_t`.
    pub fn numbered(number: u64) -> Self {
        match number {
            // 5 concerns the links between machines, and not the card.
            0 | 5 => Self::Nothing,
            2 | 7 => Self::Needed("a restart of the machine"),
            3 => Self::Needed("its peers' traffic to be drained"),
            4 => Self::DrainAndReset,
            _ => Self::Needed("a reset"),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Until {
    Time(SystemTime),
    Reset,
    Reboot,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Fault {
    card: String,
    gpu_instance: Option<u32>,
    xid: u64,
    until: Until,
    /// The driver has asked for a recovery too, so it will also show when that is done.
    is_known_to_driver: bool,
}

/// The content of the file, which a newer agent reads.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Stored {
    boot_id: String,
    faults: Vec<Fault>,
    /// The agent has let go of the cards since the last fault.
    were_cards_released: bool,
}

/// The driver reports an Xid only once, so faults are kept on disk.
pub struct Faults {
    state_dir: PathBuf,
    overrides: XidActions,
    pause: Duration,
    current: Stored,
    on_disk: Stored,
}

impl Faults {
    pub fn load(settings: &AgentSettings, state_dir: &Path) -> Self {
        let boot_id = procfs::sys::kernel::random::boot_id().unwrap_or_default();
        let json = std::fs::read(state_dir.join(FILE)).unwrap_or_default();
        let stored =
            serde_json::from_slice(&json).ok().filter(|stored: &Stored| stored.boot_id == boot_id);
        let current = stored.unwrap_or(Stored { boot_id, ..Stored::default() });
        Self {
            state_dir: state_dir.to_owned(),
            overrides: settings.xid_actions.clone(),
            pause: settings.gpu_fault_cooldown,
            on_disk: current.clone(),
            current,
        }
    }

    /// A failed write is tried again at the next call.
    pub fn save(&mut self) {
        if self.current == self.on_disk {
            return;
        }
        let write = || {
            std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.state_dir)?;
            berth_runtime::files::replace(
                &self.state_dir.join(FILE),
                &serde_json::to_vec(&self.current)?,
                true,
            )
        };
        if write().is_ok() {
            self.on_disk = self.current.clone();
        }
    }

    pub fn record(&mut self, card: &str, event: &XidEvent, recovery: Option<RecoveryAction>) {
        let XidEvent { xid, gpu_instance } = *event;
        tracing::warn!("card {card} reported Xid {xid}");
        let by_default = if recovery.is_some() { XidAction::Ignore } else { XidAction::Pause };
        let action = self.overrides.0.get(&xid).copied().or(catalogued_action(xid));
        let until = match action.unwrap_or(by_default) {
            XidAction::Ignore => return,
            XidAction::Pause => Until::Time(SystemTime::now() + self.pause),
            XidAction::Reset => Until::Reset,
            XidAction::Reboot => Until::Reboot,
        };
        let faults = &mut self.current.faults;
        faults.retain(|fault| {
            (&*fault.card, fault.gpu_instance, fault.xid) != (card, gpu_instance, xid)
        });
        faults.push(Fault {
            card: card.to_owned(),
            gpu_instance,
            xid,
            until,
            is_known_to_driver: false,
        });
        self.current.were_cards_released = false;
    }

    /// Drops the card's faults that are over.
    pub fn expire(&mut self, card: &str, recovery: Option<RecoveryAction>) {
        self.current.faults.retain_mut(|fault| match (fault.until, recovery) {
            _ if fault.card != card => true,
            (Until::Time(end), _) => SystemTime::now() < end,
            (Until::Reset, Some(RecoveryAction::Needed(_) | RecoveryAction::DrainAndReset)) => {
                fault.is_known_to_driver = true;
                true
            }
            (Until::Reset, Some(RecoveryAction::Nothing)) => !fault.is_known_to_driver,
            (Until::Reset | Until::Reboot, _) => true,
        });
    }

    pub fn record_release(&mut self) {
        self.current.were_cards_released = true;
    }

    /// Nothing shows a reset, so a node that is back in service after a drain is taken to have had one.
    pub fn assume_reset_if_released(&mut self) {
        if std::mem::take(&mut self.current.were_cards_released) {
            self.current.faults.retain(|fault| fault.until != Until::Reset);
        }
    }

    /// Why the card, or one GPU instance of it, is out of service.
    pub fn cause(&self, card: &str, gpu_instance: Option<u32>) -> Option<String> {
        let applies = |fault: &&Fault| {
            fault.card == card
                && fault
                    .gpu_instance
                    .zip(gpu_instance)
                    .is_none_or(|(failed, asked)| failed == asked)
        };
        let Fault { xid, until, .. } = self.current.faults.iter().find(applies)?;
        let remedy = match until {
            Until::Time(_) => "",
            Until::Reset => ", and needs a reset",
            Until::Reboot => ", and needs a restart of the machine",
        };
        Some(format!("it reported Xid {xid}{remedy}"))
    }
}
