//! Berth's domain types, with their units. No I/O, no clock.
//!
//! Types that derive `Serialize` are stored in Postgres as JSON, or sent to agents. Give a new field
//! a default, and keep the JSON name of an old one with `serde(rename)`.

pub mod access;
pub mod accounts;
pub mod adjustments;
pub mod advance;
pub mod allocation;
pub mod amounts;
pub mod batch;
pub mod calendar;
pub mod card_fit;
pub mod cards;
pub mod catalog;
pub mod changes;
pub mod claim_fit;
pub mod cluster_view;
pub mod constraints;
pub mod copies;
pub mod cpu_pinning;
pub mod device_topology;
pub mod dra;
pub mod durations;
pub mod error;
pub mod flavor;
pub mod gates;
pub mod idle;
pub mod idle_gangs;
pub mod indexes;
pub mod inputs;
pub mod inter_pod;
pub mod job;
pub mod job_record;
pub mod labels;
pub mod limits;
pub mod names;
pub mod node;
mod node_fit;
pub mod node_info;
pub mod object;
mod outcome;
pub mod packing;
pub mod placement;
pub mod plugins;
pub mod pod;
pub mod prebound;
mod priority_class;
pub mod quantity;
pub mod queue;
pub mod reason;
pub mod records;
pub mod request;
pub mod reservation;
pub mod resize;
pub mod retries;
pub mod rule;
pub mod run;
pub mod run_usage;
pub mod shape;
pub mod shell;
pub mod signals;
pub mod snapshot;
pub mod strategy;
pub mod taint;
pub mod text;
pub mod time;
pub mod usage;
pub mod workload;

/// Hash collections with a fixed seed, so that a simulation replays exactly.
pub type HashMap<K, V> = std::collections::HashMap<K, V, foldhash::fast::FixedState>;
pub type HashSet<T> = std::collections::HashSet<T, foldhash::fast::FixedState>;

pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
