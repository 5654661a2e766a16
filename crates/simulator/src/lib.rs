//! Runs the services' decision cores and the pod lifecycle in virtual time, with no servers.
//! Deterministic.

mod cluster_view;
mod defrag;
mod disruption;
mod estimates;
mod experiments;
mod explain;
mod forecast;
mod obstacles;
mod pending;
mod protocol_cluster;
mod queueing;
mod report;
mod scenario;

#[cfg(test)]
mod tests;
mod world;

pub use berth_api::{BlockingPod, Explanation, Forecast, PodStart, Victim};
pub use berth_scheduler::allocator::Options;
pub use cluster_view::ClusterView;
pub use defrag::defragment;
pub use estimates::{EstimateErrors, estimate_errors};
pub use experiments::{Experiment, ExperimentError, Figure, Trial, Workload};
pub use explain::explain;
pub use forecast::{ForecastOptions, forecast, forecast_all};
pub use pending::{PendingPod, pending_by_queue};
pub use queueing::{Durations, QueueFigures, QueueTrial};
pub use report::{ReasonCount, Report, Waits};
pub use scenario::Scenario;
pub use world::World;
