//! The functions that replace the driver's. Each charges first, then calls the driver, and refunds
//! if the call fails.

pub mod arrays;
pub mod contexts;
pub mod memory;
pub mod pools;
pub mod queries;
pub mod virtual_memory;

use crate::driver::{self, Status, check};
use crate::state::{Allocation, Key, STATE};
use crate::usage::Charge;

/// `CUDA_ERROR_NOT_INITIALIZED`, which NVML reads as "not supported".
pub const NO_DRIVER: Status = 3;

/// Exports a hook. In the body, which gives a `Result`, the name between bars calls the driver with
/// the hook's own arguments.
macro_rules! hook {
    ($name:ident($($argument:ident: $type:ty),*) |$call:ident| $body:expr) => {
        $crate::driver::driver_function!($name($($type),*));

        #[cfg_attr(preload, unsafe(no_mangle))]
        pub extern "C" fn $name($($argument: $type),*) -> $crate::driver::Status {
            let Some(real) = $name::find() else { return $crate::hooks::NO_DRIVER };
            $crate::driver::resolve_helpers();
            let $call = || real($($argument),*);
            // A driver that calls its own exported functions must not be charged twice.
            match $crate::sys::unless_nested(|| -> Result<(), $crate::driver::Status> { $body }) {
                Some(result) => result.err().unwrap_or($crate::driver::SUCCESS),
                None => real($($argument),*),
            }
        }
    };
}
pub(crate) use hook;

fn charge_current_device(bytes: u64) -> Result<Charge, Status> {
    let device = driver::current_device();
    STATE.with(|state| {
        let card = state.card(device)?;
        state.charge(card, card.rounded(bytes))
    })
}

/// Keeps the charge until `key`, or the current context, is freed.
fn record(key: Option<Key>, charge: Charge) {
    let allocation = Allocation::Charged { context: driver::current_context(), _charge: charge };
    if let Some(key) = key {
        STATE.with(|state| state.allocations.insert(key, allocation));
    }
}

/// `key` reads the driver's answer, once `call` has succeeded.
fn allocate(
    bytes: u64,
    call: impl FnOnce() -> Status,
    key: impl FnOnce() -> Option<Key>,
) -> Result<(), Status> {
    let charge = charge_current_device(bytes)?;
    check(call())?;
    record(key(), charge);
    Ok(())
}

/// The record is taken out first, since after the call another thread may be given the same address.
fn free(key: Key, call: impl FnOnce() -> Status) -> Result<(), Status> {
    let allocation = STATE.with(|state| state.allocations.remove(&key));
    let result = check(call());
    if let Some(allocation) = allocation {
        STATE.with(|state| match result {
            Ok(()) => state.refund(allocation),
            Err(_) => drop(state.allocations.insert(key, allocation)),
        });
    }
    result
}
