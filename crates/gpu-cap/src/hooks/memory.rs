//! Linear and managed memory.

use core::ffi::c_uint;

use super::{allocate, charge_current_device, free, hook, record};
use crate::driver::{DevicePointer, Pointer, check};
use crate::state::{Key, STATE};

hook!(cuMemAlloc_v2(pointer: Pointer<DevicePointer>, bytes: u64) |call| {
    allocate(bytes, call, || pointer.get().map(Key::Memory))
});

// Managed memory can move to the card at any time, so all of it counts.
hook!(cuMemAllocManaged(pointer: Pointer<DevicePointer>, bytes: u64, flags: c_uint) |call| {
    allocate(bytes, call, || pointer.get().map(Key::Memory))
});

hook!(cuMemAllocPitch_v2(
    pointer: Pointer<DevicePointer>, pitch: Pointer<u64>, width: u64, height: u64, element_bytes: c_uint
) |call| {
    let mut charge = charge_current_device(width.saturating_mul(height))?;
    check(call())?;
    // Only now is it known how far the driver pads each row.
    let padded = pitch.get().unwrap_or(0).saturating_mul(height);
    let padding = charge.card.rounded(padded).saturating_sub(charge.bytes());
    match STATE.with(|state| state.charge(charge.card, padding)) {
        Ok(more) => charge.absorb(more),
        Err(refusal) => {
            if let Some((free, pointer)) = cuMemFree_v2::find().zip(pointer.get()) {
                free(pointer);
            }
            return Err(refusal);
        }
    }
    record(pointer.get().map(Key::Memory), charge);
    Ok(())
});

hook!(cuMemFree_v2(pointer: DevicePointer) |call| free(Key::Memory(pointer), call));
