//! Steps: how `srun` and the other commands talk to the nodes of a running job.

pub mod connect;
pub mod interrupts;
pub mod launch;
pub mod link;
pub mod protocol;
pub mod task_output;

/// Does not wait for a read of standard input that is still under way when `future` ends.
pub fn block_on<T>(future: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = tokio::task::LocalSet::new().block_on(&runtime, future);
    runtime.shutdown_background();
    result
}
