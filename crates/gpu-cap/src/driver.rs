//! The driver's own functions, and the types of `cuda.h` that several hooks use.

use core::ffi::{CStr, c_int, c_uint, c_void};
use core::ptr::null_mut;
use core::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use crate::layout::parse_uuid;
use crate::sys::{self, Address};

/// A `CUresult`, or an `nvmlReturn_t`.
pub type Status = c_int;
pub type Device = c_int;
pub type DevicePointer = u64;
/// A context, a stream, a pool, an array, or a device of NVML.
pub type Handle = usize;

pub const SUCCESS: Status = 0;
pub const OUT_OF_MEMORY: Status = 2;

pub fn check(status: Status) -> Result<(), Status> {
    if status == SUCCESS { Ok(()) } else { Err(status) }
}

/// An argument that a program passed to a hook. The driver's API requires it to be null or valid.
/// Only a caller in C, or [`Pointer::to_local`], can make one.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Pointer<T>(*mut T);

impl<T: Copy> Pointer<T> {
    /// What `call` leaves in a variable that starts as `value`. It must not keep the pointer.
    pub fn to_local(mut value: T, call: impl FnOnce(Self)) -> T {
        call(Self(&raw mut value));
        value
    }

    pub fn get(self) -> Option<T> {
        // SAFETY: see the type.
        unsafe { self.0.as_ref().copied() }
    }

    pub fn set(self, value: T) {
        // SAFETY: see the type. Hooks set only the arguments that the driver writes.
        if let Some(target) = unsafe { self.0.as_mut() } {
            *target = value;
        }
    }
}

impl Pointer<core::ffi::c_char> {
    pub fn text(&self) -> Option<&CStr> {
        // SAFETY: see the type. Each such argument is a C string.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) })
    }
}

/// A `CUmemLocation`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Location {
    pub kind: c_int,
    pub id: c_int,
}

impl Location {
    /// `None` for the host's memory.
    pub fn device(self) -> Option<Device> {
        const DEVICE: c_int = 1;
        const LOCALITY_DOMAIN: c_int = 6;
        match self.kind {
            DEVICE => Some(self.id),
            LOCALITY_DOMAIN => Some(self.id.to_ne_bytes()[0].into()),
            _ => None,
        }
    }
}

/// The first fields of both `CUmemAllocationProp` and `CUmemPoolProps`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Properties {
    kind: c_int,
    handle_types: c_int,
    pub location: Location,
}

/// A function of the CUDA driver or, if its name says so, of NVML.
pub struct Function {
    pub name: &'static CStr,
    address: AtomicPtr<c_void>,
}

/// Stored for a function that the driver lacks, so that the search is not repeated.
const MISSING: Address = core::ptr::without_provenance_mut(1);

impl Function {
    /// `name` ends in a NUL.
    pub const fn new(name: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { panic!() };
        Self { name, address: AtomicPtr::new(null_mut()) }
    }

    /// What the driver exports under the name. `None` if the program has not loaded the driver.
    pub fn exported(&self) -> Option<Address> {
        let is_nvml = self.name.to_bytes().starts_with(b"nvml");
        let library = sys::loaded_library(if is_nvml { b"libnvidia-ml.so" } else { b"libcuda.so" });
        // SAFETY: the handle is open, and the name is a C string.
        (!library.is_null()).then(|| unsafe { sys::real_dlsym()(library, self.name.as_ptr()) })
    }

    pub fn address(&self) -> Option<Address> {
        if self.address.load(Relaxed).is_null() {
            let found = Some(self.exported()?).filter(|found| !found.is_null());
            let _ = self.address.compare_exchange(
                null_mut(),
                found.unwrap_or(MISSING),
                Relaxed,
                Relaxed,
            );
        }
        Some(self.address.load(Relaxed)).filter(|address| *address != MISSING)
    }

    /// Records the address that `cuGetProcAddress` gave.
    pub fn set_address(&self, address: Address) {
        self.address.store(address, Relaxed);
    }
}

/// Declares `NAME::FUNCTION`, and `NAME::find()`, which gives the driver's function if there is one.
macro_rules! driver_function {
    ($name:ident($($type:ty),*)) => {
        pub mod $name {
            #[allow(unused_imports)]
            use super::*;
            use $crate::driver::{Function, Status};

            pub type Signature = extern "C" fn($($type),*) -> Status;
            pub static FUNCTION: Function = Function::new(concat!(stringify!($name), "\0"));

            pub fn find() -> Option<Signature> {
                let address = FUNCTION.address()?;
                // SAFETY: the signature is that of NVIDIA's header. The driver checks its handles.
                Some(unsafe { core::mem::transmute::<$crate::sys::Address, Signature>(address) })
            }
        }
    };
}
pub(crate) use driver_function;

driver_function!(cuCtxGetCurrent(&mut Handle));
driver_function!(cuCtxGetDevice(&mut Device));
driver_function!(cuDeviceGetUuid(&mut [u8; 16], Device));
driver_function!(cuDeviceGetMemPool(&mut Handle, Device));
driver_function!(cuMemPoolGetAttribute(Handle, c_int, &mut u64));
driver_function!(cuMemPoolTrimTo(Handle, usize));
driver_function!(cuStreamGetDevice(Handle, &mut Device));
driver_function!(cuStreamIsCapturing(Handle, &mut c_int));
driver_function!(cuStreamSynchronize(Handle));
driver_function!(cuThreadExchangeStreamCaptureMode(&mut c_int));
driver_function!(nvmlDeviceGetIndex(Handle, &mut c_uint));
driver_function!(nvmlDeviceGetUUID(Handle, &mut [u8; 96], c_uint));

/// Finds what is needed while the state is locked. A search takes the loader's lock, whose holder may
/// be running a library's constructor, and waiting for the state.
pub fn resolve_helpers() {
    sys::library_path();
    for function in [
        &cuCtxGetDevice::FUNCTION,
        &cuDeviceGetUuid::FUNCTION,
        &cuMemPoolGetAttribute::FUNCTION,
        &cuMemPoolTrimTo::FUNCTION,
        &cuStreamGetDevice::FUNCTION,
        &cuThreadExchangeStreamCaptureMode::FUNCTION,
    ] {
        function.address();
    }
}

/// While any thread captures a graph, a call about a pool would spoil the capture, unless the
/// calling thread has said that it knows better.
fn beside_captures<T>(call: impl FnOnce() -> T) -> T {
    const RELAXED: c_int = 2;
    let Some(exchange) = cuThreadExchangeStreamCaptureMode::find() else { return call() };
    let mut mode = RELAXED;
    let is_exchanged = exchange(&mut mode) == SUCCESS;
    let result = call();
    if is_exchanged {
        exchange(&mut mode);
    }
    result
}

/// What a call writes, or `None` if the driver lacks the call or the call fails.
pub fn ask<T: Default>(call: impl FnOnce(&mut T) -> Option<Status>) -> Option<T> {
    let mut answer = T::default();
    (call(&mut answer)? == SUCCESS).then_some(answer)
}

/// 0 if there is none.
pub fn current_context() -> Handle {
    ask(|context| Some(cuCtxGetCurrent::find()?(context))).unwrap_or(0)
}

pub fn current_device() -> Device {
    ask(|device| Some(cuCtxGetDevice::find()?(device))).unwrap_or(0)
}

pub fn uuid_of(device: Device) -> Option<[u8; 16]> {
    ask(|uuid| Some(cuDeviceGetUuid::find()?(uuid, device)))
}

/// Not for a stream that is being captured.
pub fn device_of(stream: Handle) -> Device {
    ask(|device| Some(cuStreamGetDevice::find()?(stream, device))).unwrap_or_else(current_device)
}

pub fn is_capturing(stream: Handle) -> bool {
    ask(|status| Some(cuStreamIsCapturing::find()?(stream, status)))
        .is_some_and(|status| status != 0)
}

pub fn synchronize(stream: Handle) {
    if let Some(synchronize) = cuStreamSynchronize::find() {
        beside_captures(|| synchronize(stream));
    }
}

/// The pool from which `cuMemAllocAsync` takes a device's memory.
pub fn current_pool(device: Device) -> Option<Handle> {
    beside_captures(|| ask(|pool| Some(cuDeviceGetMemPool::find()?(pool, device))))
}

fn pool_attribute(pool: Handle, attribute: c_int) -> Option<u64> {
    beside_captures(|| ask(|value| Some(cuMemPoolGetAttribute::find()?(pool, attribute, value))))
}

/// The memory that a pool holds, in use or not. 0 from a driver that never says.
pub fn pool_reserved_bytes(pool: Handle) -> Option<u64> {
    const RESERVED_MEM_CURRENT: c_int = 5;
    match cuMemPoolGetAttribute::find() {
        Some(_) => pool_attribute(pool, RESERVED_MEM_CURRENT),
        None => Some(0),
    }
}

/// Only recent drivers say.
pub fn pool_location(pool: Handle) -> Option<Location> {
    const LOCATION_ID: c_int = 11;
    const LOCATION_TYPE: c_int = 12;
    let kind = pool_attribute(pool, LOCATION_TYPE).filter(|kind| *kind != 0)? as c_int;
    Some(Location { kind, id: pool_attribute(pool, LOCATION_ID)? as c_int })
}

/// Gives the pool's unused memory back to the card.
pub fn trim_pool(pool: Handle) {
    if let Some(trim) = cuMemPoolTrimTo::find() {
        beside_captures(|| trim(pool, 0));
    }
}

/// The UUID and the index of a device of NVML.
pub fn identify_in_nvml(device: Handle) -> (Option<[u8; 16]>, usize) {
    let mut text = [0; 96];
    let size = text.len() as c_uint;
    let status = nvmlDeviceGetUUID::find().map(|get| get(device, &mut text, size));
    let id = CStr::from_bytes_until_nul(&text).ok().filter(|_| status == Some(SUCCESS));
    let index = ask(|index| Some(nvmlDeviceGetIndex::find()?(device, index))).unwrap_or(0);
    (id.and_then(|id| parse_uuid(id.to_str().ok()?)), index as usize)
}
