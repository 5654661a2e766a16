//! The numbers of a MIG instance, which name its device files. NVML's wrapper lacks these two calls.

use nvml_wrapper::Device;

/// (GPU instance, compute instance). `None` if the driver does not say.
#[allow(unsafe_code)]
pub fn mig_instance_ids(instance: &Device) -> Option<(u32, u32)> {
    const SUCCESS: u32 = 0;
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
