//! The decision cores of queue-binding and of the allocator. Each takes events and returns effects,
//! with no I/O and no clock.

pub mod allocator;
pub mod queueing;
