//! What processes cost, by `/proc`.

use std::time::Duration;

/// Linux reports CPU time in hundredths of a second.
const TICKS_A_SECOND: f64 = 100.0;

/// CPU time of a process and of the children that it has reaped.
pub fn process_cpu_seconds(pid: u32) -> f64 {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    let fields = stat.rsplit_once(')').map_or("", |(_, fields)| fields).split(' ').skip(12).take(4);
    fields.map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>() / TICKS_A_SECOND
}

/// CPU time of a process and all its descendants, since Postgres works in child processes.
pub fn cpu_seconds(pid: u32) -> f64 {
    let children = std::fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| {
        let stat = std::fs::read_to_string(entry.path().join("stat")).ok()?;
        (stat.rsplit_once(')')?.1.split(' ').nth(2)? == pid.to_string())
            .then(|| entry.file_name().to_str()?.parse().ok())?
    });
    process_cpu_seconds(pid) + children.map(cpu_seconds).sum::<f64>()
}

/// How many cores the processes keep busy, over the coming `period`.
pub fn cores(pids: &[u32], period: Duration) -> f64 {
    let spent = || pids.iter().copied().map(cpu_seconds).sum::<f64>();
    let before = spent();
    std::thread::sleep(period);
    (spent() - before) / period.as_secs_f64()
}

pub fn resident_mib(pid: u32) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let kib = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    kib.trim().trim_end_matches(" kB").parse::<f64>().unwrap() / 1024.0
}
