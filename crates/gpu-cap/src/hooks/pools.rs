//! Memory that is allocated in stream order, from pools. Each call has a second form, `_ptsz`, for
//! programs with a default stream for each thread.

use super::{allocate, free, hook};
use crate::driver::{
    self, Device, DevicePointer, Handle, OUT_OF_MEMORY, Pointer, Properties, Status, check,
    device_of,
};
use crate::state::{Allocation, Key, Pool, STATE, State};

/// The handle that names a thread's default stream, in either form of a call.
const STREAM_PER_THREAD: Handle = 2;

fn per_thread(stream: Handle) -> Handle {
    if stream == 0 { STREAM_PER_THREAD } else { stream }
}

/// `device` is `None` for the host's memory.
fn add_pool(state: &mut State, handle: Handle, device: Option<Device>) -> Result<(), Status> {
    let card = device.map(|device| state.card(device)).transpose()?;
    state
        .pools
        .insert(handle, card.map(|card| Pool { charge: card.empty_charge(), bytes_in_use: 0 }));
    Ok(())
}

struct Request {
    pointer: Pointer<DevicePointer>,
    bytes: u64,
    stream: Handle,
}

impl Request {
    /// With no `pool`, from the current one of the stream's device.
    fn take(self, pool: Option<Handle>, call: impl Fn() -> Status) -> Result<(), Status> {
        // Such a call only adds a node to a graph, and most questions about its stream would spoil that.
        if driver::is_capturing(self.stream) {
            return check(call());
        }
        let Some(pool) = pool.or_else(|| driver::current_pool(device_of(self.stream))) else {
            return allocate(self.bytes, call, || self.pointer.get().map(Key::Memory));
        };
        // The second try finds the pool trimmed.
        for _ in 0..2 {
            if STATE.with(|state| self.charge_and_call(state, pool, &call))? {
                return Ok(());
            }
            self.give_back(pool)?;
        }
        Err(OUT_OF_MEMORY)
    }

    fn give_back(&self, pool: Handle) -> Result<(), Status> {
        let pointer = self.pointer.get().unwrap_or(0);
        free(Key::Memory(pointer), || {
            let status = cuMemFreeAsync::find().map(|free| free(pointer, self.stream));
            driver::synchronize(self.stream);
            driver::trim_pool(pool);
            status.unwrap_or(OUT_OF_MEMORY)
        })
    }

    /// Gives false if the pool grew past the cap, as when its unused memory was in small pieces.
    fn charge_and_call(
        &self,
        state: &mut State,
        handle: Handle,
        call: impl FnOnce() -> Status,
    ) -> Result<bool, Status> {
        if !state.pools.contains_key(&handle) {
            let location = driver::pool_location(handle);
            let device = location.map_or_else(|| Some(device_of(self.stream)), |at| at.device());
            add_pool(state, handle, device)?;
        }
        let Some(Some(pool)) = state.pools.get_mut(&handle) else {
            return check(call()).map(|()| true);
        };
        let card = pool.charge.card;
        let growth = match card.try_charge(self.bytes) {
            Some(growth) => growth,
            None => {
                pool.refresh(handle);
                let unused = pool.charge.bytes() - pool.bytes_in_use;
                let growth = card.try_charge(self.bytes.saturating_sub(unused));
                growth.map_or_else(|| state.charge(card, self.bytes), Ok)?
            }
        };
        check(call())?;

        let Some(Some(pool)) = state.pools.get_mut(&handle) else { return Ok(true) };
        pool.charge.absorb(growth);
        let admitted = pool.charge.bytes();
        pool.bytes_in_use += self.bytes;
        pool.refresh(handle);
        let may_be_over = pool.charge.bytes() > admitted && card.used() > card.cap();
        let allocation = Allocation::Pooled { pool: handle, bytes: self.bytes };
        state.allocations.insert(Key::Memory(self.pointer.get().unwrap_or(0)), allocation);
        if may_be_over {
            state.refresh(card);
        }
        Ok(!may_be_over || card.used() <= card.cap())
    }
}

hook!(cuMemAllocAsync(pointer: Pointer<DevicePointer>, bytes: u64, stream: Handle) |call| {
    Request { pointer, bytes, stream }.take(None, call)
});

hook!(cuMemAllocAsync_ptsz(pointer: Pointer<DevicePointer>, bytes: u64, stream: Handle) |call| {
    Request { pointer, bytes, stream: per_thread(stream) }.take(None, call)
});

hook!(cuMemAllocFromPoolAsync(pointer: Pointer<DevicePointer>, bytes: u64, pool: Handle, stream: Handle) |call| {
    Request { pointer, bytes, stream }.take(Some(pool), call)
});

hook!(cuMemAllocFromPoolAsync_ptsz(pointer: Pointer<DevicePointer>, bytes: u64, pool: Handle, stream: Handle) |call| {
    Request { pointer, bytes, stream: per_thread(stream) }.take(Some(pool), call)
});

hook!(cuMemFreeAsync(pointer: DevicePointer, stream: Handle) |call| free(Key::Memory(pointer), call));
hook!(cuMemFreeAsync_ptsz(pointer: DevicePointer, stream: Handle) |call| free(Key::Memory(pointer), call));

hook!(cuMemPoolCreate(pool: Pointer<Handle>, properties: Pointer<Properties>) |call| {
    check(call())?;
    if let Some((handle, properties)) = pool.get().zip(properties.get()) {
        // A pool on another's card is refused at its first allocation.
        let _ = STATE.with(|state| add_pool(state, handle, properties.location.device()));
    }
    Ok(())
});

hook!(cuMemPoolTrimTo(handle: Handle, bytes_to_keep: u64) |call| STATE.with(|state| {
    check(call())?;
    if let Some(Some(pool)) = state.pools.get_mut(&handle) {
        pool.refresh(handle);
    }
    Ok(())
}));

// What is still allocated from the pool stays until it is freed, so each part gets its own charge.
hook!(cuMemPoolDestroy(handle: Handle) |call| STATE.with(|state| {
    check(call())?;
    let Some(Some(destroyed)) = state.pools.remove(&handle) else { return Ok(()) };
    for allocation in state.allocations.values_mut() {
        if let Allocation::Pooled { pool, bytes } = *allocation
            && pool == handle
        {
            let mut charge = destroyed.charge.card.empty_charge();
            charge.set(bytes);
            *allocation = Allocation::Charged { context: 0, _charge: charge };
        }
    }
    Ok(())
}));
