//! Memory that is created apart from its addresses, as for PyTorch's expandable segments. Such
//! memory lasts until its last handle and its last mapping are gone.

use alloc::sync::Arc;
use alloc::vec::Vec;

use super::hook;
use crate::driver::{DevicePointer, Pointer, Properties, check};
use crate::state::{Mapping, STATE};

hook!(cuMemCreate(handle: Pointer<u64>, bytes: u64, properties: Pointer<Properties>, flags: u64) |call| {
    let Some(device) = properties.get().and_then(|properties| properties.location.device()) else {
        return check(call());
    };
    let charge = STATE.with(|state| {
        let card = state.card(device)?;
        state.charge(card, bytes)
    })?;
    check(call())?;
    if let Some(handle) = handle.get() {
        STATE.with(|state| state.handles.insert(handle, Vec::from([Arc::new(charge)])));
    }
    Ok(())
});

// The next three calls keep the lock, so that no other thread can be given a handle that is still
// recorded.

hook!(cuMemRetainAllocationHandle(handle: Pointer<u64>, address: DevicePointer) |call| STATE.with(|state| {
    check(call())?;
    let before = state.mappings.range(..=address).next_back();
    let containing = before.filter(|(start, mapping)| address - *start < mapping.bytes);
    if let Some((handle, (_, mapping))) = handle.get().zip(containing) {
        state.handles.entry(handle).or_default().push(mapping.charge.clone());
    }
    Ok(())
}));

hook!(cuMemRelease(handle: u64) |call| STATE.with(|state| {
    check(call())?;
    if let Some(references) = state.handles.get_mut(&handle) {
        references.pop();
        if references.is_empty() {
            state.handles.remove(&handle);
        }
    }
    Ok(())
}));

hook!(cuMemMap(address: DevicePointer, bytes: u64, offset: u64, handle: u64, flags: u64) |call| STATE.with(|state| {
    check(call())?;
    if let Some(charge) = state.handles.get(&handle).and_then(|references| references.first()) {
        state.mappings.insert(address, Mapping { bytes, charge: charge.clone() });
    }
    Ok(())
}));

// One call can end several adjacent mappings. It may wait for the card, so it does not keep the lock.
hook!(cuMemUnmap(address: DevicePointer, bytes: u64) |call| {
    let range = address..address.saturating_add(bytes);
    let ended: Vec<_> = STATE.with(|state| state.mappings.extract_if(range, |_, _| true).collect());
    check(call()).inspect_err(|_| STATE.with(|state| state.mappings.extend(ended)))
});
