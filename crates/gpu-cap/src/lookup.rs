//! Gives a program the hooks, however it looks the driver's functions up.
//!
//! A program that links to the driver finds the exported hooks first. The CUDA runtime does not
//! link: it gets `cuGetProcAddress` from `dlsym`, and all else from that. So both are replaced too.
//! Any other function is the driver's own, and costs nothing more to call.

use core::ffi::{CStr, c_char, c_int};
use core::ptr::null_mut;

use crate::driver::{Function, Pointer, SUCCESS, Status, driver_function};
use crate::hooks::{NO_DRIVER, arrays, contexts, memory, pools, queries, virtual_memory};
use crate::sys::{self, Address, RTLD_DEFAULT, RTLD_NEXT};

/// The flag of `cuGetProcAddress` that asks for the `_ptsz` form of a function.
const PER_THREAD_DEFAULT_STREAM: u64 = 2;
/// The version of CUDA whose headers the hooks were checked against.
const NEWEST_VERSION: c_int = 13050;

struct Hook {
    real: &'static Function,
    replacement: Address,
    /// The first version of CUDA in which the function's bare name means this form.
    since: c_int,
}

// SAFETY: the address is that of a function.
unsafe impl Sync for Hook {}

macro_rules! hooks {
    ($($module:ident::$name:ident $since:literal,)*) => {
        &[$(Hook { real: &$module::$name::FUNCTION, replacement: $module::$name as Address, since: $since }),*]
    };
}

static HOOKS: &[Hook] = hooks![
    self::cuGetProcAddress 0,
    self::cuGetProcAddress_v2 12000,
    memory::cuMemAlloc_v2 3020,
    memory::cuMemAllocPitch_v2 3020,
    memory::cuMemAllocManaged 0,
    memory::cuMemFree_v2 3020,
    virtual_memory::cuMemCreate 0,
    virtual_memory::cuMemRetainAllocationHandle 0,
    virtual_memory::cuMemRelease 0,
    virtual_memory::cuMemMap 0,
    virtual_memory::cuMemUnmap 0,
    pools::cuMemAllocAsync 0,
    pools::cuMemAllocAsync_ptsz 0,
    pools::cuMemAllocFromPoolAsync 0,
    pools::cuMemAllocFromPoolAsync_ptsz 0,
    pools::cuMemFreeAsync 0,
    pools::cuMemFreeAsync_ptsz 0,
    pools::cuMemPoolCreate 0,
    pools::cuMemPoolTrimTo 0,
    pools::cuMemPoolDestroy 0,
    arrays::cuArrayCreate_v2 3020,
    arrays::cuArray3DCreate_v2 3020,
    arrays::cuMipmappedArrayCreate 0,
    arrays::cuArrayDestroy 0,
    arrays::cuMipmappedArrayDestroy 0,
    contexts::cuCtxCreate_v2 3020,
    contexts::cuCtxCreate_v3 11040,
    contexts::cuCtxCreate_v4 12050,
    contexts::cuCtxDestroy_v2 4000,
    contexts::cuDevicePrimaryCtxRetain 0,
    contexts::cuDevicePrimaryCtxRelease 0,
    contexts::cuDevicePrimaryCtxRelease_v2 11000,
    contexts::cuDevicePrimaryCtxReset 0,
    contexts::cuDevicePrimaryCtxReset_v2 11000,
    queries::cuMemGetInfo_v2 3020,
    queries::cuDeviceTotalMem_v2 3020,
    queries::nvmlDeviceGetMemoryInfo 0,
    queries::nvmlDeviceGetMemoryInfo_v2 0,
];

fn hook_named(name: &CStr) -> Option<&'static Hook> {
    HOOKS.iter().find(|hook| hook.real.name == name)
}

/// The hook for a bare name such as `cuMemAlloc`: its newest form that `version` knows.
fn hook_for(bare_name: &CStr, version: c_int, flags: u64) -> Option<&'static Hook> {
    let is_per_thread = |hook: &Hook| hook.real.name.to_bytes().ends_with(b"_ptsz");
    let is_candidate = |hook: &&Hook| {
        hook.real.name.to_bytes().split(|byte| *byte == b'_').next() == Some(bare_name.to_bytes())
            && hook.since <= version
            && (flags & PER_THREAD_DEFAULT_STREAM != 0 || !is_per_thread(hook))
    };
    HOOKS.iter().filter(is_candidate).max_by_key(|hook| (hook.since, is_per_thread(hook)))
}

/// Asks the driver, by `ask`, and replaces its answer with a hook if there is one.
fn get_proc_address(
    name: Pointer<c_char>,
    function: Pointer<Address>,
    (version, flags): (c_int, u64),
    ask: impl Fn(Pointer<Address>, c_int) -> Status,
) -> Status {
    let status = ask(function, version);
    let hook = name.text().and_then(|name| hook_for(name, version, flags));
    let answer = function.get().filter(|answer| status == SUCCESS && !answer.is_null());
    let Some((hook, answer)) = hook.zip(answer) else { return status };
    // A driver that takes its own functions' addresses from the loader answers with a hook.
    let is_hook = HOOKS.iter().any(|hook| hook.replacement == answer);
    // A newer form may have other arguments, so a hook would crash the program.
    let is_newer_form = version > NEWEST_VERSION
        && answer != Pointer::to_local(null_mut(), |known| _ = ask(known, NEWEST_VERSION));
    if !is_hook && !is_newer_form {
        hook.real.set_address(answer);
        function.set(hook.replacement);
    }
    status
}

driver_function!(cuGetProcAddress(Pointer<c_char>, Pointer<Address>, c_int, u64));
driver_function!(cuGetProcAddress_v2(Pointer<c_char>, Pointer<Address>, c_int, u64, Address));

#[cfg_attr(preload, unsafe(no_mangle))]
pub extern "C" fn cuGetProcAddress(
    name: Pointer<c_char>,
    function: Pointer<Address>,
    version: c_int,
    flags: u64,
) -> Status {
    let Some(real) = cuGetProcAddress::find() else { return NO_DRIVER };
    let ask = |function, version| real(name, function, version, flags);
    get_proc_address(name, function, (version, flags), ask)
}

#[cfg_attr(preload, unsafe(no_mangle))]
pub extern "C" fn cuGetProcAddress_v2(
    name: Pointer<c_char>,
    function: Pointer<Address>,
    version: c_int,
    flags: u64,
    outcome: Address,
) -> Status {
    let Some(real) = cuGetProcAddress_v2::find() else { return NO_DRIVER };
    let ask = |function, version| real(name, function, version, flags, outcome);
    get_proc_address(name, function, (version, flags), ask)
}

/// `dlsym`, for a name that has a hook.
extern "C" fn dlsym_of_hook(handle: Address, name: Pointer<c_char>) -> Address {
    let Some(hook) = name.text().and_then(hook_named) else { return null_mut() };
    let of_driver = hook.real.exported().unwrap_or(null_mut());
    // Hooks call the driver directly, so a library that wraps the next definition cannot loop.
    let handle = if handle == RTLD_NEXT { RTLD_DEFAULT } else { handle };
    // SAFETY: the handle is the caller's own, and the name is a C string.
    let found = unsafe { sys::real_dlsym()(handle, hook.real.name.as_ptr()) };
    if found == hook.replacement && of_driver.is_null() {
        // A program that tests for the driver must not find it here. This search fails, and so
        // sets `dlerror`, unless some later library has the name.
        // SAFETY: as above.
        let next = unsafe { sys::real_dlsym()(RTLD_NEXT, hook.real.name.as_ptr()) };
        // A tail call would search from the program, and so find the hook again.
        return core::hint::black_box(next);
    }
    if found == of_driver && !found.is_null() { hook.replacement } else { found }
}

/// The function that is to answer a call of `dlsym`.
extern "C" fn choose_dlsym(_: Address, name: Pointer<c_char>) -> Address {
    match name.text().and_then(hook_named) {
        Some(_) => dlsym_of_hook as Address,
        None => sys::real_dlsym() as Address,
    }
}

/// Ends in a jump, not a call, since the C library's `dlsym` searches according to its caller's
/// address.
// SAFETY: the code keeps both arguments and the return address, and leaves the stack as it was.
#[cfg(all(preload, any(target_arch = "x86_64", target_arch = "aarch64")))]
#[unsafe(naked)]
#[unsafe(no_mangle)]
pub extern "C" fn dlsym(handle: Address, name: Pointer<c_char>) -> Address {
    #[cfg(target_arch = "x86_64")]
    core::arch::naked_asm!(
        "push rdi",
        "push rsi",
        "sub rsp, 8",
        "call {choose}",
        "add rsp, 8",
        "pop rsi",
        "pop rdi",
        "jmp rax",
        choose = sym choose_dlsym,
    );
    #[cfg(target_arch = "aarch64")]
    core::arch::naked_asm!(
        "stp x29, x30, [sp, #-32]!",
        "stp x0, x1, [sp, #16]",
        "bl {choose}",
        "mov x16, x0",
        "ldp x0, x1, [sp, #16]",
        "ldp x29, x30, [sp], #32",
        "br x16",
        choose = sym choose_dlsym,
    );
}
