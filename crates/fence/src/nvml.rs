//! The calls of NVML that its wrapper lacks, or whose answers the wrapper cuts short.

use std::ffi::{CString, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use nvml_wrapper::{Device, EventSet, Nvml};

const SUCCESS: u32 = 0;

/// The numbers of a MIG instance, which name its device files: (GPU instance, compute instance).
/// `None` if the driver does not say.
#[allow(unsafe_code)]
pub fn mig_instance_ids(instance: &Device) -> Option<(u32, u32)> {
    let library = instance.nvml().lib();
    let get_gpu_instance = library.nvmlDeviceGetGpuInstanceId.as_ref().ok()?;
    let get_compute_instance = library.nvmlDeviceGetComputeInstanceId.as_ref().ok()?;
    let mut ids = (0, 0);
    // SAFETY: the handle lives as long as `instance`, and each call writes one `unsigned int`.
    let results = unsafe {
        let handle = instance.handle();
        [get_gpu_instance(handle, &mut ids.0), get_compute_instance(handle, &mut ids.1)]
    };
    (results == [SUCCESS; 2]).then_some(ids)
}

pub struct XidEvent {
    pub xid: u64,
    /// The GPU instance of a partitioned card, if the error is confined to one.
    pub gpu_instance: Option<u32>,
}

/// Does not wait. `events` must be registered for Xids alone.
#[allow(unsafe_code)]
pub fn next_xid(nvml: &Nvml, events: &EventSet) -> Option<XidEvent> {
    let wait = nvml.lib().nvmlEventSetWait_v2.as_ref().ok()?;
    // SAFETY: an event is a pointer and numbers, so zeros are valid. The set outlives the call.
    let (result, event) = unsafe {
        let mut event = std::mem::zeroed();
        (wait(events.handle(), &mut event, 0), event)
    };
    let gpu_instance = Some(event.gpuInstanceId).filter(|id| *id != u32::MAX);
    (result == SUCCESS).then_some(XidEvent { xid: event.eventData, gpu_instance })
}

/// An `nvmlGetMemoryLimits_v1_t`. The call that sets limits reads only its first three fields.
#[repr(C)]
struct MemoryLimits {
    cgroup: *const c_char,
    soft_bytes: u64,
    hard_bytes: u64,
    used_bytes: u64,
}

type LimitsCall = unsafe extern "C" fn(*mut c_void, &mut MemoryLimits) -> u32;

/// The calls that set and get a cgroup's limits, which drivers have from R615.
#[allow(unsafe_code)]
fn memory_limit_calls(nvml: &Nvml) -> Option<[LimitsCall; 2]> {
    // SAFETY: both functions have this signature in `nvml.h`.
    let find = |name: &[u8]| unsafe {
        nvml.lib().__library.get::<LimitsCall>(name).ok().map(|call| *call)
    };
    Some([find(b"nvmlDeviceSetMemoryLimits_v1")?, find(b"nvmlDeviceGetMemoryLimits_v1")?])
}

pub fn has_memory_limits(nvml: &Nvml) -> bool {
    memory_limit_calls(nvml).is_some()
}

/// Has the driver limit a leaf cgroup's memory on the card. Gives whether the limit reads back.
#[allow(unsafe_code)]
pub fn limit_memory(card: &Device, cgroup: &Path, bytes: u64) -> bool {
    let Some([set, get]) = memory_limit_calls(card.nvml()) else { return false };
    let Ok(cgroup) = CString::new(cgroup.as_os_str().as_bytes()) else { return false };
    // A soft limit would stay on the cgroup's ancestors after the cgroup is gone.
    let limits = |hard_bytes| MemoryLimits {
        cgroup: cgroup.as_ptr(),
        soft_bytes: 0,
        hard_bytes,
        used_bytes: 0,
    };
    let mut read_back = limits(0);
    // SAFETY: the library and the handle live as long as `card`, and the path outlives both calls.
    let have_succeeded = unsafe {
        let handle = card.handle().cast();
        set(handle, &mut limits(bytes)) == SUCCESS && get(handle, &mut read_back) == SUCCESS
    };
    have_succeeded && read_back.hard_bytes == bytes
}
