//! The cap's library and its files. Each container with a share has a folder, `RUN/CONTAINER`,
//! with its own copy of the library, so an upgrade changes no running pod.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File, Permissions};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use berth_gpu_cap::layout::{CardLimit, LIMITS_FILE, NO_UUID, ROW_BYTES, USAGE_FILE, parse_uuid};
use berth_model::cards::WHOLE_MILLI;
use berth_model::placement::Grant;
use berth_model::run::{DesiredRun, HostMount, RunId};
use berth_settings::AgentSettings;
use rustix::fs::{StatVfsMountFlags, statvfs};

use crate::host;
use crate::host::accounts::Account;

/// The size of a page of a card's memory.
const PAGE_BYTES: u64 = 2 << 20;
const LIBRARY_FILE: &str = "libberth-gpu-cap.so";
const PRELOAD_FILE: &str = "ld.so.preload";
const DIR_IN_CONTAINER: &str = "/.berth-gpu-cap";
/// Pods' accounts cannot enter a root agent's own folder.
const DIR_OF_ROOT: &str = "/var/lib/berth-gpu-caps";

/// What a card takes beyond the bytes that are asked for. Pretend cards take nothing.
#[derive(Clone, Copy, Default)]
struct Overheads {
    context_bytes: u64,
    page_bytes: u64,
}

/// The folder of all of a node's caps.
pub struct Caps {
    dir: PathBuf,
    is_on: bool,
    overheads: Overheads,
}

/// One container's cap.
pub struct Cap {
    dir: PathBuf,
    pub container: String,
    pub cards: Vec<Grant>,
    overheads: Overheads,
}

fn write(path: &Path, bytes: &[u8], mode: u32) -> std::io::Result<()> {
    berth_runtime::files::replace(path, bytes, false)?;
    fs::set_permissions(path, Permissions::from_mode(mode))
}

/// Sets the mode whatever the umask, but leaves a folder that exists as it is.
fn create_dir(dir: &Path, mode: u32) -> std::io::Result<()> {
    if dir.is_dir() {
        return Ok(());
    }
    DirBuilder::new().recursive(true).mode(mode).create(dir)?;
    fs::set_permissions(dir, Permissions::from_mode(mode))
}

impl Caps {
    pub fn new(settings: &AgentSettings, state_dir: &Path) -> std::io::Result<Self> {
        let is_for_other_accounts = host::is_root() && settings.kubelet_dir.is_none();
        let by_default =
            if is_for_other_accounts { DIR_OF_ROOT.into() } else { state_dir.join("gpu-caps") };
        let context_bytes = settings.gpu_context_memory.units().try_into().unwrap_or(0);
        Ok(Self {
            dir: std::path::absolute(settings.gpu_cap_dir.clone().unwrap_or(by_default))?,
            is_on: settings.gpu_cap,
            overheads: match settings.fake_gpus {
                Some(_) => Overheads::default(),
                None => Overheads { context_bytes, page_bytes: PAGE_BYTES },
            },
        })
    }

    /// The cap that the container would have.
    fn cap(&self, run: &DesiredRun, container: &str) -> Cap {
        Cap {
            dir: self.dir.join(run.id.to_string()).join(container),
            container: container.to_owned(),
            cards: run.cards.iter().filter(|card| card.container == container).cloned().collect(),
            overheads: self.overheads,
        }
    }

    /// The caps that have been installed for a run.
    pub fn of(&self, run: &DesiredRun) -> Vec<Cap> {
        let mut containers: Vec<&str> = run.cards.iter().map(|card| &*card.container).collect();
        containers.sort_unstable();
        containers.dedup();
        let caps = containers.into_iter().map(|container| self.cap(run, container));
        caps.filter(|cap| cap.dir.exists()).collect()
    }

    /// Says why a process could not load the library from the folder, if it could not.
    pub fn check(&self, account: Option<&Account>) -> anyhow::Result<()> {
        let shown = self.dir.display();
        let existing = self.dir.ancestors().filter_map(|dir| Some((dir, dir.metadata().ok()?)));
        for (index, (dir, metadata)) in existing.enumerate() {
            let is_noexec = index == 0 && statvfs(dir)?.f_flag.contains(StatVfsMountFlags::NOEXEC);
            ensure!(!is_noexec, "the disk of {shown} lets no program run");
            let is_closed_to = |account: &&Account| {
                let is_in_group = metadata.gid() == account.gid && metadata.mode() & 0o010 != 0;
                metadata.uid() != account.uid && !is_in_group && metadata.mode() & 0o001 == 0
            };
            // An agent that is not root runs processes as itself.
            if let Some(account) = account.filter(|_| host::is_root()).filter(is_closed_to) {
                anyhow::bail!("the user {} cannot enter {}", account.name, dir.display());
            }
        }
        let has_separator = self.dir.to_string_lossy().contains([' ', ':']);
        ensure!(
            !has_separator || account.is_none(),
            "LD_PRELOAD cannot name {shown}, which has a space or a colon"
        );
        Ok(())
    }

    /// Writes the files of a container that has a share. `account` is that of a plain process.
    /// `None` if the container needs no cap.
    pub fn install(
        &self,
        run: &DesiredRun,
        container: &str,
        account: Option<&Account>,
    ) -> anyhow::Result<Option<Cap>> {
        let cap = self.cap(run, container);
        // The size of a card that only a plugin knows is 0.
        let is_share = |card: &Grant| card.milli < WHOLE_MILLI && card.memory_mib > 0;
        if !self.is_on || !cap.cards.iter().any(is_share) {
            return Ok(None);
        }
        let installed = self.check(account).and_then(|()| {
            create_dir(&self.dir, 0o711)?;
            create_dir(&self.dir.join(run.id.to_string()), 0o711)?;
            Ok(cap.write_files(account)?)
        });
        installed.with_context(|| {
            format!(
                "its share cannot be capped from {}; the agent's settings are gpu_cap_dir and gpu_cap",
                self.dir.display()
            )
        })?;
        Ok(Some(cap))
    }

    /// Brings a run's caps in line with its shares.
    pub fn update(&self, run: &DesiredRun) {
        for cap in self.of(run) {
            if let Err(error) = cap.update() {
                tracing::warn!(run = %run.id, "its cap cannot be resized: {error}");
            }
        }
    }

    /// The runs that have a folder.
    pub fn runs(&self) -> Vec<RunId> {
        let entries = self.dir.read_dir().into_iter().flatten().flatten();
        entries.filter_map(|entry| RunId::parse(entry.file_name().to_str()?)).collect()
    }

    pub fn remove(&self, run: RunId) {
        let _ = fs::remove_dir_all(self.dir.join(run.to_string()));
    }
}

impl Cap {
    fn limits(&self) -> Vec<u8> {
        let limit = |card: &Grant| {
            let cap_bytes = u64::from(card.memory_mib) << 20;
            let uuid = parse_uuid(&card.id).unwrap_or(NO_UUID);
            // The charge for a context is an estimate, which must not shut a small share altogether.
            let context_bytes = self.overheads.context_bytes.min(cap_bytes / 2);
            CardLimit { uuid, cap_bytes, context_bytes, page_bytes: self.overheads.page_bytes }
        };
        self.cards.iter().map(limit).flat_map(CardLimit::to_bytes).collect()
    }

    /// A container with an image may run as any user, so its usage is open to all, in a closed folder.
    fn write_files(&self, account: Option<&Account>) -> std::io::Result<()> {
        create_dir(&self.dir, if account.is_some() { 0o755 } else { 0o700 })?;
        write(&self.library(), berth_gpu_cap::LIBRARY, 0o555)?;
        write(&self.dir.join(LIMITS_FILE), &self.limits(), 0o644)?;
        let usage = self.dir.join(USAGE_FILE);
        // Real zeros, since a write to a hole in a mapped file would crash the pod on a full disk.
        let zeros = vec![0; (1 + self.cards.len()) * ROW_BYTES];
        write(&usage, &zeros, if account.is_some() { 0o600 } else { 0o666 })?;
        match account {
            Some(account) => std::os::unix::fs::chown(usage, Some(account.uid), None),
            None => {
                let line = format!("{DIR_IN_CONTAINER}/{LIBRARY_FILE}\n");
                write(&self.dir.join(PRELOAD_FILE), line.as_bytes(), 0o444)
            }
        }
    }

    pub fn library(&self) -> PathBuf {
        self.dir.join(LIBRARY_FILE)
    }

    /// By their paths in the container. No variable of the pod's can undo `/etc/ld.so.preload`.
    pub fn mounts(&self) -> BTreeMap<String, HostMount> {
        let mount = |file: &str, dir: &str| {
            let host_path = self.dir.join(file).display().to_string();
            (format!("{dir}/{file}"), HostMount { host_path, is_read_only: file != USAGE_FILE })
        };
        let beside_library =
            [LIBRARY_FILE, LIMITS_FILE, USAGE_FILE].map(|file| mount(file, DIR_IN_CONTAINER));
        beside_library.into_iter().chain([mount(PRELOAD_FILE, "/etc")]).collect()
    }

    /// Whether the process is in the container that has these mounts.
    pub fn is_mounted_for(&self, pid: u32) -> bool {
        let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
        let seen =
            identity(Path::new(&format!("/proc/{pid}/root{DIR_IN_CONTAINER}/{LIMITS_FILE}")));
        seen.is_some() && seen == identity(&self.dir.join(LIMITS_FILE))
    }

    /// Writes resized shares in place, where the running processes have them mapped.
    fn update(&self) -> std::io::Result<()> {
        let path = self.dir.join(LIMITS_FILE);
        let stored = fs::read(&path)?;
        let limits = self.limits();
        if stored != limits && stored.len() == limits.len() {
            File::options().write(true).open(path)?.write_all_at(&limits, 0)?;
        }
        Ok(())
    }

    /// Whether the library has charged any process for memory on the card.
    pub fn has_charges_on(&self, card: &str) -> bool {
        let Some(index) = self.cards.iter().position(|given| given.id == card) else {
            return false;
        };
        let mut row = [0; ROW_BYTES];
        let read = |file: File| file.read_exact_at(&mut row, ((1 + index) * ROW_BYTES) as u64);
        File::open(self.dir.join(USAGE_FILE)).and_then(read).is_ok() && row != [0; ROW_BYTES]
    }
}
