//! Contexts. Each takes memory of its own, and frees all that was allocated in it when it ends.

use core::ffi::{c_int, c_uint};

use super::hook;
use crate::driver::{Device, Handle, Pointer, Status, check};
use crate::state::{Allocation, Key, PrimaryContext, STATE};
use crate::sys::Address;

/// The state is not locked during the call, in which the driver may load libraries.
fn create(
    context: Pointer<Handle>,
    device: Device,
    call: impl FnOnce() -> Status,
) -> Result<(), Status> {
    let charge = STATE.with(|state| {
        let card = state.card(device)?;
        state.charge(card, card.context_bytes())
    })?;
    check(call())?;
    let context = context.get().unwrap_or(0);
    let allocation = Allocation::Charged { context, _charge: charge };
    STATE.with(|state| state.allocations.insert(Key::Context(context), allocation));
    Ok(())
}

hook!(cuCtxCreate_v2(context: Pointer<Handle>, flags: c_uint, device: Device) |call| {
    create(context, device, call)
});

hook!(cuCtxCreate_v3(
    context: Pointer<Handle>, affinities: Address, count: c_int, flags: c_uint, device: Device
) |call| {
    create(context, device, call)
});

hook!(cuCtxCreate_v4(context: Pointer<Handle>, parameters: Address, flags: c_uint, device: Device) |call| {
    create(context, device, call)
});

hook!(cuCtxDestroy_v2(context: Handle) |call| {
    check(call())?;
    STATE.with(|state| state.refund_context(context));
    Ok(())
});

hook!(cuDevicePrimaryCtxRetain(context: Pointer<Handle>, device: Device) |call| {
    let is_charged = STATE.with(|state| {
        let primary = state.primary_contexts.get(&device);
        primary.is_some_and(|primary| state.allocations.contains_key(&Key::Context(primary.handle)))
    });
    if is_charged { check(call())? } else { create(context, device, call)? }
    STATE.with(|state| {
        let retained = state.primary_contexts.get(&device).map_or(0, |primary| primary.retain_count);
        let handle = context.get().unwrap_or(0);
        state.primary_contexts.insert(device, PrimaryContext { handle, retain_count: retained + 1 });
    });
    Ok(())
});

fn release_primary(device: Device, call: impl FnOnce() -> Status) -> Result<(), Status> {
    check(call())?;
    STATE.with(|state| {
        let Some(primary) = state.primary_contexts.get_mut(&device) else { return };
        primary.retain_count = primary.retain_count.saturating_sub(1);
        if let PrimaryContext { handle, retain_count: 0 } = *primary {
            state.refund_context(handle);
        }
    });
    Ok(())
}

fn reset_primary(device: Device, call: impl FnOnce() -> Status) -> Result<(), Status> {
    check(call())?;
    STATE.with(|state| {
        if let Some(primary) = state.primary_contexts.get(&device) {
            state.refund_context(primary.handle);
        }
    });
    Ok(())
}

hook!(cuDevicePrimaryCtxRelease(device: Device) |call| release_primary(device, call));
hook!(cuDevicePrimaryCtxRelease_v2(device: Device) |call| release_primary(device, call));
hook!(cuDevicePrimaryCtxReset(device: Device) |call| reset_primary(device, call));
hook!(cuDevicePrimaryCtxReset_v2(device: Device) |call| reset_primary(device, call));
