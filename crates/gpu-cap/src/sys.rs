//! The C library, as safe functions. Each of these symbols is in glibc 2.17, and each constant is
//! the same on x86-64 and AArch64.

use alloc::ffi::CString;
use core::cell::UnsafeCell;
use core::ffi::{CStr, c_char, c_int, c_void};
use core::ptr::{null, null_mut};
use core::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize, Ordering::Relaxed};

pub type Address = *mut c_void;
pub type Dlsym = unsafe extern "C" fn(Address, *const c_char) -> Address;

pub const RTLD_DEFAULT: Address = null_mut();
pub const RTLD_NEXT: Address = -1_isize as Address;
const RTLD_LAZY_NOLOAD: c_int = 0x1 | 0x4;
const O_RDWR: c_int = 2;
const O_CLOEXEC: c_int = 0x80000;
const SEEK_END: c_int = 2;
const PROT_READ: c_int = 1;
const PROT_WRITE: c_int = 2;
const MAP_SHARED: c_int = 1;
const MADV_DONTFORK: c_int = 10;
const F_OFD_SETLK: c_int = 37;
const F_WRLCK: i16 = 1;
const F_UNLCK: i16 = 2;

#[repr(C)]
struct FileLock {
    kind: i16,
    whence: i16,
    start: i64,
    length: i64,
    pid: c_int,
}

/// The first fields of `dl_phdr_info`.
#[repr(C)]
struct LoadedObject {
    base: usize,
    path: *const c_char,
}

type VisitObject = extern "C" fn(&LoadedObject, usize, &mut Search) -> c_int;

unsafe extern "C" {
    fn dlvsym(handle: Address, name: *const c_char, version: *const c_char) -> Address;
    fn dlopen(path: *const c_char, flags: c_int) -> Address;
    fn dladdr(address: Address, info: &mut [*const c_char; 4]) -> c_int;
    #[allow(improper_ctypes, reason = "the loader only passes `search` on")]
    safe fn dl_iterate_phdr(visit: VisitObject, search: &mut Search) -> c_int;
    fn open(path: *const c_char, flags: c_int, ...) -> c_int;
    fn close(file: c_int) -> c_int;
    safe fn lseek(file: c_int, offset: i64, whence: c_int) -> i64;
    fn fcntl(file: c_int, command: c_int, ...) -> c_int;
    fn write(file: c_int, bytes: *const u8, length: usize) -> isize;
    fn mmap(
        at: Address,
        length: usize,
        mode: c_int,
        flags: c_int,
        file: c_int,
        from: i64,
    ) -> Address;
    fn madvise(at: Address, length: usize, advice: c_int) -> c_int;
    fn pthread_mutex_lock(mutex: *mut RawMutex) -> c_int;
    fn pthread_mutex_unlock(mutex: *mut RawMutex) -> c_int;
    safe fn pthread_self() -> usize;
    fn __register_atfork(
        before: Address,
        parent: Address,
        child: extern "C" fn(),
        owner: Address,
    ) -> c_int;
}

// Before glibc 2.34 these are in libdl. A process that lacks libdl can neither load the driver nor
// call `dlsym`, and must still start.
#[cfg(preload)]
core::arch::global_asm!(".weak dlvsym", ".weak dlopen", ".weak dladdr");

/// The C library's `dlsym`, which this library's own hides.
pub fn real_dlsym() -> Dlsym {
    const VERSION: &CStr =
        if cfg!(target_arch = "x86_64") { c"GLIBC_2.2.5" } else { c"GLIBC_2.17" };
    static FOUND: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
    extern "C" fn find_nothing(_: Address, _: *const c_char) -> Address {
        null_mut()
    }
    // The compiler takes a function's address never to be null.
    let has_libdl = !core::hint::black_box(dlvsym as Address).is_null();
    if has_libdl && FOUND.load(Relaxed).is_null() {
        // SAFETY: both arguments are C strings.
        FOUND.store(unsafe { dlvsym(RTLD_NEXT, c"dlsym".as_ptr(), VERSION.as_ptr()) }, Relaxed);
    }
    // SAFETY: the address is null, or that of `dlsym`, which has this signature.
    let found = unsafe { core::mem::transmute::<Address, Option<Dlsym>>(FOUND.load(Relaxed)) };
    found.unwrap_or(find_nothing)
}

struct Search {
    prefix: &'static [u8],
    path: Option<CString>,
}

/// A handle to the loaded library whose file name begins with `prefix`, or null. The handle is
/// never closed, so the library's functions stay valid.
pub fn loaded_library(prefix: &'static [u8]) -> Address {
    extern "C" fn visit(object: &LoadedObject, _: usize, search: &mut Search) -> c_int {
        // SAFETY: the loader gives each object a C string, which lasts through this call.
        let path = unsafe { CStr::from_ptr(object.path) };
        let name = path.to_bytes().rsplit(|byte| *byte == b'/').next().unwrap_or_default();
        search.path = name.starts_with(search.prefix).then(|| path.into());
        search.path.is_some().into()
    }
    let mut search = Search { prefix, path: None };
    dl_iterate_phdr(visit, &mut search);
    // SAFETY: the path is a C string, and with `RTLD_NOLOAD` no code is loaded.
    search.path.map_or(null_mut(), |path| unsafe { dlopen(path.as_ptr(), RTLD_LAZY_NOLOAD) })
}

/// The path that this library was loaded from. Only the first call takes the loader's lock.
pub fn library_path() -> Option<&'static CStr> {
    static PATH: AtomicPtr<c_char> = AtomicPtr::new(null_mut());
    let mut info = [null(); 4];
    // SAFETY: `info` has the size of a `Dl_info`.
    if PATH.load(Relaxed).is_null() && unsafe { dladdr(library_path as Address, &mut info) } != 0 {
        PATH.store(info[0].cast_mut(), Relaxed);
    }
    let path = Some(PATH.load(Relaxed)).filter(|path| !path.is_null())?;
    // SAFETY: the first field of a `Dl_info` is a C string, which lasts as long as the library.
    Some(unsafe { CStr::from_ptr(path) })
}

/// The path of a file in this library's folder.
pub fn beside_library(name: &str) -> Option<CString> {
    let path = library_path()?.to_bytes();
    let folder_length = path.iter().rposition(|byte| *byte == b'/')? + 1;
    CString::new([&path[..folder_length], name.as_bytes()].concat()).ok()
}

pub fn print_error(text: &str) {
    // SAFETY: the pointer and the length are those of `text`.
    unsafe { write(2, text.as_ptr(), text.len()) };
}

pub struct File {
    descriptor: c_int,
    is_writable: bool,
}

impl File {
    pub fn open(path: &CStr, is_writable: bool) -> Option<Self> {
        let flags = O_CLOEXEC | if is_writable { O_RDWR } else { 0 };
        // SAFETY: the path is a C string.
        let descriptor = unsafe { open(path.as_ptr(), flags) };
        (descriptor >= 0).then(|| Self { descriptor, is_writable })
    }

    /// Maps the whole file for the rest of the process's life. The mapping keeps this file's locks
    /// after the descriptor is closed, and a forked child inherits neither.
    pub fn map(&self) -> Option<&'static [AtomicU64]> {
        let length = usize::try_from(lseek(self.descriptor, 0, SEEK_END)).ok()?;
        let mode = PROT_READ | if self.is_writable { PROT_WRITE } else { 0 };
        // SAFETY: the new mapping is aligned to a page, is never unmapped, and is reached only
        // through atomics. The one reference to it is forgotten in a forked child.
        unsafe {
            let start = mmap(null_mut(), length, mode, MAP_SHARED, self.descriptor, 0);
            let is_mapped = start as isize != -1 && madvise(start, length, MADV_DONTFORK) == 0;
            is_mapped.then(|| core::slice::from_raw_parts(start.cast(), length / size_of::<u64>()))
        }
    }

    /// Locks one byte, unless another open file has it locked.
    pub fn try_lock(&self, byte: usize) -> bool {
        self.set_lock(F_WRLCK, byte)
    }

    pub fn unlock(&self, byte: usize) {
        self.set_lock(F_UNLCK, byte);
    }

    fn set_lock(&self, kind: i16, byte: usize) -> bool {
        let lock = FileLock { kind, whence: 0, start: byte as i64, length: 1, pid: 0 };
        // SAFETY: this command reads one `struct flock`.
        unsafe { fcntl(self.descriptor, F_OFD_SETLK, &raw const lock) == 0 }
    }
}

impl Drop for File {
    fn drop(&mut self) {
        // SAFETY: nothing else has this descriptor.
        unsafe { close(self.descriptor) };
    }
}

/// At least as large as a `pthread_mutex_t`, which is unlocked when it is all zeros.
type RawMutex = [u64; 8];

pub struct Mutex<T> {
    raw: UnsafeCell<RawMutex>,
    value: UnsafeCell<T>,
}

// SAFETY: the value is reached only with the mutex locked.
unsafe impl<T: Send> Sync for Mutex<T> {}

impl<T> Mutex<T> {
    pub const fn new(value: T) -> Self {
        Self { raw: UnsafeCell::new([0; 8]), value: UnsafeCell::new(value) }
    }

    pub fn with<R>(&'static self, action: impl FnOnce(&mut T) -> R) -> R {
        // SAFETY: a static mutex never moves, and while it is locked the reference is the only one.
        unsafe {
            pthread_mutex_lock(self.raw.get());
            let result = action(&mut *self.value.get());
            pthread_mutex_unlock(self.raw.get());
            result
        }
    }

    /// Unlocks the mutex, and replaces the value without dropping it.
    ///
    /// # Safety
    ///
    /// No thread may be in [`Self::with`].
    pub unsafe fn reset(&self, value: T) {
        // SAFETY: the caller rules out any other reference.
        unsafe {
            self.raw.get().write([0; 8]);
            self.value.get().write(value);
        }
    }
}

pub fn after_fork_in_child(handler: extern "C" fn()) {
    // SAFETY: the other handlers may be null. So may the owner, for a library that is never unloaded.
    unsafe { __register_atfork(null_mut(), null_mut(), handler, null_mut()) };
}

/// The threads that are in [`unless_nested`]. Rust's thread locals need `std`, and before glibc 2.34
/// those of C need a library that the process may lack.
static THREADS_INSIDE: [AtomicUsize; 64] = [const { AtomicUsize::new(0) }; 64];

/// Runs `action`, unless this thread is already inside such a call.
pub fn unless_nested<R>(action: impl FnOnce() -> R) -> Option<R> {
    let thread = pthread_self();
    if THREADS_INSIDE.iter().any(|entry| entry.load(Relaxed) == thread) {
        return None;
    }
    let entry = THREADS_INSIDE
        .iter()
        .find(|entry| entry.compare_exchange(0, thread, Relaxed, Relaxed).is_ok());
    let result = action();
    if let Some(entry) = entry {
        entry.store(0, Relaxed);
    }
    Some(result)
}

/// For a forked child, whose new threads may get the ids of its parent's.
pub fn forget_threads() {
    for entry in &THREADS_INSIDE {
        entry.store(0, Relaxed);
    }
}

/// What `std` would provide.
#[cfg(preload)]
mod runtime {
    use core::alloc::{GlobalAlloc, Layout};

    unsafe extern "C" {
        safe fn abort() -> !;
        safe fn malloc(bytes: usize) -> *mut u8;
        fn free(memory: *mut u8);
    }

    #[panic_handler]
    fn panic(_: &core::panic::PanicInfo) -> ! {
        abort()
    }

    /// AddressSanitizer would otherwise end a program in which another library is loaded first.
    #[unsafe(no_mangle)]
    extern "C" fn __asan_default_options() -> *const core::ffi::c_char {
        c"verify_asan_link_order=0".as_ptr()
    }

    struct Malloc;

    #[global_allocator]
    static ALLOCATOR: Malloc = Malloc;

    // SAFETY: `malloc` aligns enough for every type of this crate.
    unsafe impl GlobalAlloc for Malloc {
        unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
            malloc(layout.size())
        }

        unsafe fn dealloc(&self, memory: *mut u8, _: Layout) {
            // SAFETY: the memory came from `alloc`.
            unsafe { free(memory) }
        }
    }
}
