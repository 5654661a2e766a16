//! Whether the kernel has killed a process of this pod for its memory.

/// The words are those that people search a job's output for.
pub const OUT_OF_MEMORY: &str =
    "oom-kill: Out Of Memory; it used more than the job's limit on this node";

/// How many it has killed, by either version of cgroups. 0 if that cannot be read.
pub fn kills() -> u64 {
    let cgroups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let file = |line: &str| match line.splitn(3, ':').skip(1).collect::<Vec<_>>()[..] {
        ["", path] => Some(format!("/sys/fs/cgroup{path}/memory.events")),
        ["memory", path] => Some(format!("/sys/fs/cgroup/memory{path}/memory.oom_control")),
        _ => None,
    };
    let count =
        |text: String| text.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok());
    cgroups
        .lines()
        .filter_map(file)
        .find_map(|file| count(std::fs::read_to_string(file).ok()?))
        .unwrap_or(0)
}
