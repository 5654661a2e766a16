//! The memory that all of a container's processes have on each card.
//!
//! Each process counts its bytes in its own slot of a shared file, and holds a file lock on that
//! slot. The kernel drops the lock however the process ends, so a slot with no lock can be cleared.
//! A charge within the cap takes no lock and no system call.

use alloc::boxed::Box;
use alloc::ffi::CString;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::layout::{CardLimit, LIMITS_FILE, NO_UUID, SLOTS, USAGE_FILE};
use crate::sys::{self, File};

const LIMIT_WORDS: usize = size_of::<CardLimit>() / size_of::<u64>();

pub struct Usage {
    path: CString,
    limits: &'static [[AtomicU64; LIMIT_WORDS]],
    slots_taken: &'static AtomicU64,
    rows: &'static [[AtomicU64; SLOTS]],
    slot: usize,
}

impl Usage {
    pub fn open() -> Result<&'static Self, &'static str> {
        let limits =
            sys::beside_library(LIMITS_FILE).and_then(|path| File::open(&path, false)?.map());
        let limits = limits.ok_or("its file of limits cannot be read")?.as_chunks().0;
        let unwritable = "its file of usage cannot be written";
        let path = sys::beside_library(USAGE_FILE).ok_or(unwritable)?;
        let file = File::open(&path, true).ok_or(unwritable)?;
        let all_rows = file.map().ok_or(unwritable)?.as_chunks().0;
        let (header, rows) = all_rows
            .split_first()
            .filter(|(_, rows)| rows.len() == limits.len())
            .ok_or("its file of usage has the wrong size")?;
        let slot = (0..SLOTS).find(|slot| file.try_lock(*slot));
        let slot = slot.ok_or("no slot of its file of usage can be locked")?;
        let usage = Self { path, limits, slots_taken: &header[0], rows, slot };
        usage.clear(slot);
        usage.slots_taken.fetch_max(slot as u64 + 1, SeqCst);
        Ok(Box::leak(Box::new(usage)))
    }

    /// `None` for a card that the container was not given. Without a UUID, the ordinal decides.
    pub fn card(&'static self, uuid: Option<[u8; 16]>, ordinal: usize) -> Option<Card> {
        let is_wanted = |card: &Card| match (uuid, card.uuid()) {
            (None, _) | (_, NO_UUID) => card.index == ordinal,
            (Some(wanted), given) => wanted == given,
        };
        (0..self.limits.len()).map(|index| Card { usage: self, index }).find(is_wanted)
    }

    fn slots_taken(&self) -> usize {
        (self.slots_taken.load(SeqCst) as usize).min(SLOTS)
    }

    fn clear(&self, slot: usize) {
        for row in self.rows {
            row[slot].store(0, SeqCst);
        }
    }

    pub fn refund_dead_processes(&self) {
        let Some(file) = File::open(&self.path, true) else { return };
        for slot in (0..self.slots_taken()).filter(|slot| *slot != self.slot) {
            if self.rows.iter().any(|row| row[slot].load(SeqCst) != 0) && file.try_lock(slot) {
                self.clear(slot);
                file.unlock(slot);
            }
        }
    }
}

/// The container's share of one card.
#[derive(Clone, Copy)]
pub struct Card {
    pub usage: &'static Usage,
    index: usize,
}

impl Card {
    fn limit_word(self, word: usize) -> u64 {
        self.usage.limits[self.index][word].load(Relaxed)
    }

    fn uuid(self) -> [u8; 16] {
        let halves = [0, 1].map(|word| self.limit_word(word).to_ne_bytes());
        core::array::from_fn(|byte| halves[byte / 8][byte % 8])
    }

    pub fn cap(self) -> u64 {
        self.limit_word(2)
    }

    pub fn context_bytes(self) -> u64 {
        self.limit_word(3)
    }

    /// What an allocation outside a pool really takes.
    pub fn rounded(self, bytes: u64) -> u64 {
        let page_bytes = self.limit_word(4);
        let is_rounded = page_bytes > 0 && bytes > page_bytes / 2;
        if is_rounded { bytes.div_ceil(page_bytes).saturating_mul(page_bytes) } else { bytes }
    }

    pub fn used(self) -> u64 {
        let slots = &self.usage.rows[self.index][..self.usage.slots_taken()];
        slots.iter().fold(0, |sum, slot| sum.saturating_add(slot.load(SeqCst)))
    }

    /// A charge of no bytes.
    pub fn empty_charge(self) -> Charge {
        Charge { card: self, bytes: 0 }
    }

    /// Of two processes that race, each adds its bytes before it sums. So at least one sees the
    /// other's, and tries again.
    pub fn try_charge(self, bytes: u64) -> Option<Charge> {
        let mut charge = self.empty_charge();
        if bytes == 0 {
            return Some(charge);
        }
        while self.used().saturating_add(bytes) <= self.cap() {
            charge.set(bytes);
            if self.used() <= self.cap() {
                return Some(charge);
            }
            charge.set(0);
        }
        None
    }
}

/// Bytes in this process's slot. Dropping the charge refunds them.
pub struct Charge {
    pub card: Card,
    bytes: u64,
}

impl Charge {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Records the amount, whether or not it fits.
    pub fn set(&mut self, bytes: u64) {
        let Card { usage, index } = self.card;
        usage.rows[index][usage.slot].fetch_add(bytes.wrapping_sub(self.bytes), SeqCst);
        self.bytes = bytes;
    }

    /// Takes over the bytes of another charge on the same card.
    pub fn absorb(&mut self, mut other: Self) {
        self.bytes += core::mem::take(&mut other.bytes);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}
