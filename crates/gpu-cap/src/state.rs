//! What this process has allocated, so that each free can be refunded.

use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::vec::Vec;

use crate::driver::{self, Device, DevicePointer, Handle, OUT_OF_MEMORY, Status};
use crate::sys::{self, Mutex};
use crate::usage::{Card, Charge, Usage};

pub static STATE: Mutex<State> = Mutex::new(State::new());

/// The driver names each kind of allocation separately.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    Memory(DevicePointer),
    Array(Handle),
    MipmappedArray(Handle),
    Context(Handle),
}

pub enum Allocation {
    /// Freed at the latest with its context.
    Charged { context: Handle, _charge: Charge },
    /// The pool has the charge.
    Pooled { pool: Handle, bytes: u64 },
}

/// A pool keeps freed memory, so it is charged for all that it holds.
pub struct Pool {
    pub charge: Charge,
    pub bytes_in_use: u64,
}

impl Pool {
    pub fn refresh(&mut self, handle: Handle) {
        let reserved = driver::pool_reserved_bytes(handle).unwrap_or(self.charge.bytes());
        self.charge.set(reserved.max(self.bytes_in_use));
    }
}

/// A range of addresses that `cuMemMap` has mapped.
pub struct Mapping {
    pub bytes: u64,
    pub charge: Arc<Charge>,
}

pub struct PrimaryContext {
    pub handle: Handle,
    pub retain_count: u32,
}

pub struct State {
    /// Opened at the first use, so a process that never calls the driver pays nothing.
    usage: Option<Option<&'static Usage>>,
    cards: BTreeMap<Device, Card>,
    pub allocations: BTreeMap<Key, Allocation>,
    /// `None` for a pool of the host's memory.
    pub pools: BTreeMap<Handle, Option<Pool>>,
    /// By handle, one reference for `cuMemCreate` and one for each `cuMemRetainAllocationHandle`.
    pub handles: BTreeMap<u64, Vec<Arc<Charge>>>,
    pub mappings: BTreeMap<DevicePointer, Mapping>,
    pub primary_contexts: BTreeMap<Device, PrimaryContext>,
}

/// A child has none of its parent's GPU memory, and takes a slot of its own.
extern "C" fn forget_parent() {
    // SAFETY: a forked child has only the thread that called `fork`, and no hook calls that.
    unsafe { STATE.reset(State::new()) };
    sys::forget_threads();
}

impl State {
    const fn new() -> Self {
        Self {
            usage: None,
            cards: BTreeMap::new(),
            allocations: BTreeMap::new(),
            pools: BTreeMap::new(),
            handles: BTreeMap::new(),
            mappings: BTreeMap::new(),
            primary_contexts: BTreeMap::new(),
        }
    }

    pub fn usage(&mut self) -> Option<&'static Usage> {
        *self.usage.get_or_insert_with(|| {
            sys::after_fork_in_child(forget_parent);
            let explain = |why: &&str| {
                sys::print_error(
                    &["berth: the GPU memory cap refuses all memory: ", why, "\n"].concat(),
                );
            };
            Usage::open().inspect_err(explain).ok()
        })
    }

    /// The container may have nothing of a card that it was not given.
    pub fn card(&mut self, device: Device) -> Result<Card, Status> {
        if let Some(card) = self.cards.get(&device) {
            return Ok(*card);
        }
        let uuid = driver::uuid_of(device);
        let card = self.usage().and_then(|usage| usage.card(uuid, device as usize));
        // Before `cuInit` the driver gives no UUID, and the ordinal is only a guess.
        if let Some((card, _)) = card.zip(uuid) {
            self.cards.insert(device, card);
        }
        card.ok_or(OUT_OF_MEMORY)
    }

    /// Like the driver, takes unused memory from the process's pools before it refuses.
    pub fn charge(&mut self, card: Card, bytes: u64) -> Result<Charge, Status> {
        if let Some(charge) = card.try_charge(bytes) {
            return Ok(charge);
        }
        self.refresh(card);
        if let Some(charge) = card.try_charge(bytes) {
            return Ok(charge);
        }
        for (handle, pool) in &mut self.pools {
            if let Some(pool) = pool.as_mut().filter(|pool| pool.charge.bytes() > pool.bytes_in_use)
            {
                driver::trim_pool(*handle);
                pool.refresh(*handle);
            }
        }
        card.try_charge(bytes).ok_or(OUT_OF_MEMORY)
    }

    /// Refunds the memory that was freed with no call to a hook.
    pub fn refresh(&mut self, card: Card) {
        card.usage.refund_dead_processes();
        for (handle, pool) in &mut self.pools {
            if let Some(pool) = pool {
                pool.refresh(*handle);
            }
        }
    }

    pub fn refund(&mut self, allocation: Allocation) {
        if let Allocation::Pooled { pool: handle, bytes } = allocation
            && let Some(Some(pool)) = self.pools.get_mut(&handle)
        {
            pool.bytes_in_use = pool.bytes_in_use.saturating_sub(bytes);
            pool.refresh(handle);
        }
    }

    /// Pools, and the memory of `cuMemCreate`, outlive their context.
    pub fn refund_context(&mut self, ended: Handle) {
        self.allocations.retain(
            |_, allocation| !matches!(allocation, Allocation::Charged { context, .. } if *context == ended),
        );
    }
}
