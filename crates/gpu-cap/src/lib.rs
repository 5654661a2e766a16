//! The library that keeps a container within its share of each card's memory.
//!
//! It is preloaded into every process of the container, and stands between the process and the
//! allocation calls of NVIDIA's driver. It guards against accidents, not against intent.
//!
//! `build.rs` compiles the shared library, with `--cfg preload`. The agent uses only [`LIBRARY`]
//! and [`layout`].
//!
//! - `lookup`: gives a program the hooks, however it looks a function up.
//! - `hooks`: one for each call that takes, frees or reports memory.
//! - `state`: what this process has allocated.
//! - `usage`: what all the container's processes have, in a shared file.
//! - `driver`: the driver's own functions.
//! - `sys`: the C library.

#![no_std]
// Without `preload` no hook is exported, so none seems to be used.
#![cfg_attr(not(preload), allow(dead_code))]
// The hooks have the driver's names.
#![allow(non_snake_case, non_upper_case_globals)]

extern crate alloc;

mod driver;
mod hooks;
pub mod layout;
mod lookup;
mod state;
mod sys;
mod usage;

/// The shared library.
#[cfg(not(preload))]
pub const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libberth_gpu_cap.so"));
