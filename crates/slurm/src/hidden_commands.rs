//! The commands that this program runs as parts of jobs, and that nobody types.

/// In a pod's command, the agent's own program: the pod's user may be unable to reach it by any other path.
pub const THIS_PROGRAM: &str = "/proc/self/exe";
pub const NODE_COMMAND: &str = "slurm-node";
pub const RELAY_COMMAND: &str = "slurm-relay";
pub const TASK_COMMAND: &str = "slurm-task";
pub const WATCH_COMMAND: &str = "slurm-watch";

pub const ALL: [&str; 4] = [NODE_COMMAND, RELAY_COMMAND, TASK_COMMAND, WATCH_COMMAND];
