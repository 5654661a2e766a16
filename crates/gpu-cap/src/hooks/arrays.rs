//! Arrays, which back textures. The driver does not say how large one is, so that is estimated.

use core::ffi::c_uint;

use super::{allocate, free, hook};
use crate::driver::{Handle, Pointer};
use crate::state::Key;

const LAYERED_OR_CUBEMAP: c_uint = 0x01 | 0x04;
/// Such an array gets its memory from `cuMemCreate`.
const SPARSE_OR_DEFERRED: c_uint = 0x40 | 0x80;

/// A `CUDA_ARRAY_DESCRIPTOR`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Descriptor2d {
    width: u64,
    height: u64,
    format: c_uint,
    channels: c_uint,
}

/// A `CUDA_ARRAY3D_DESCRIPTOR`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Descriptor3d {
    width: u64,
    height: u64,
    depth: u64,
    format: c_uint,
    channels: c_uint,
    flags: c_uint,
}

/// By `CUarray_format`.
fn element_bytes(format: c_uint, channels: c_uint) -> u64 {
    let channels = u64::from(channels.max(1));
    match format {
        // Compressed in blocks.
        0x91..=0x9e => 1,
        // 8 bits.
        0x01 | 0x08 | 0xc0..=0xc2 | 0xc6..=0xc8 => channels,
        // 32 bits.
        0x03 | 0x0a | 0x20 => 4 * channels,
        // 16 bits, which is also the most that the formats of video take.
        _ => 2 * channels,
    }
}

impl Descriptor3d {
    fn bytes(self, levels: c_uint) -> u64 {
        if self.flags & SPARSE_OR_DEFERRED != 0 {
            return 0;
        }
        let level_bytes = |level: u32| {
            // Each level halves every dimension, but has all the layers.
            let depth = self.depth >> if self.flags & LAYERED_OR_CUBEMAP == 0 { level } else { 0 };
            let sizes = [self.width >> level, self.height >> level, depth].map(|size| size.max(1));
            sizes.into_iter().fold(element_bytes(self.format, self.channels), u64::saturating_mul)
        };
        (0..levels.clamp(1, u64::BITS)).map(level_bytes).fold(0, u64::saturating_add)
    }
}

hook!(cuArrayCreate_v2(array: Pointer<Handle>, descriptor: Pointer<Descriptor2d>) |call| {
    let bytes = descriptor.get().map_or(0, |Descriptor2d { width, height, format, channels }| {
        Descriptor3d { width, height, depth: 0, format, channels, flags: 0 }.bytes(1)
    });
    allocate(bytes, call, || array.get().map(Key::Array))
});

hook!(cuArray3DCreate_v2(array: Pointer<Handle>, descriptor: Pointer<Descriptor3d>) |call| {
    let bytes = descriptor.get().map_or(0, |descriptor| descriptor.bytes(1));
    allocate(bytes, call, || array.get().map(Key::Array))
});

hook!(cuMipmappedArrayCreate(array: Pointer<Handle>, descriptor: Pointer<Descriptor3d>, levels: c_uint) |call| {
    let bytes = descriptor.get().map_or(0, |descriptor| descriptor.bytes(levels));
    allocate(bytes, call, || array.get().map(Key::MipmappedArray))
});

hook!(cuArrayDestroy(array: Handle) |call| free(Key::Array(array), call));
hook!(cuMipmappedArrayDestroy(array: Handle) |call| free(Key::MipmappedArray(array), call));
