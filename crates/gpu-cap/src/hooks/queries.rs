//! The calls by which a framework sizes itself. They report the share as if it were the card.

use core::ffi::c_uint;

use super::hook;
use crate::driver::{self, Device, Handle, Pointer, check};
use crate::state::{STATE, State};
use crate::usage::Card;

/// An `nvmlMemory_t`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Memory {
    total: u64,
    free: u64,
    used: u64,
}

/// An `nvmlMemory_v2_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct MemoryV2 {
    version: c_uint,
    total: u64,
    reserved: u64,
    free: u64,
    used: u64,
}

/// No more of the share is free than of the card.
fn share_of(state: &mut State, card: Card, card_free: u64) -> Memory {
    state.refresh(card);
    let total = card.cap();
    let free = total.saturating_sub(card.used()).min(card_free);
    Memory { total, free, used: total - free }
}

/// `None` for another's card, which NVML may list.
fn share_in_nvml(device: Handle, card_free: u64) -> Option<Memory> {
    let (uuid, index) = driver::identify_in_nvml(device);
    STATE.with(|state| {
        let card = state.usage()?.card(uuid, index)?;
        Some(share_of(state, card, card_free))
    })
}

hook!(cuMemGetInfo_v2(free: Pointer<u64>, total: Pointer<u64>) |call| {
    check(call())?;
    let device = driver::current_device();
    let share = STATE.with(|state| {
        let card = state.card(device).ok()?;
        Some(share_of(state, card, free.get().unwrap_or(0)))
    });
    let share = share.unwrap_or_default();
    free.set(share.free);
    total.set(share.total);
    Ok(())
});

hook!(cuDeviceTotalMem_v2(total: Pointer<u64>, device: Device) |call| {
    check(call())?;
    if let Ok(card) = STATE.with(|state| state.card(device)) {
        total.set(card.cap());
    }
    Ok(())
});

hook!(nvmlDeviceGetMemoryInfo(device: Handle, memory: Pointer<Memory>) |call| {
    check(call())?;
    if let Some(share) = memory.get().and_then(|of_card| share_in_nvml(device, of_card.free)) {
        memory.set(share);
    }
    Ok(())
});

hook!(nvmlDeviceGetMemoryInfo_v2(device: Handle, memory: Pointer<MemoryV2>) |call| {
    check(call())?;
    if let Some(of_card) = memory.get()
        && let Some(Memory { total, free, used }) = share_in_nvml(device, of_card.free)
    {
        memory.set(MemoryV2 { total, reserved: 0, free, used, ..of_card });
    }
    Ok(())
});
