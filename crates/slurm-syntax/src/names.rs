//! Slurm's names as Berth's, and the names of signals.

use crate::digits;

/// By number, from 1. The numbers are those of x86 and Arm.
const SIGNALS: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD \
    CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";

/// The name of the Queue or PriorityClass for a partition, an account or a QOS: `GPU_long` is `gpu-long`.
pub fn object_name(name: &str) -> String {
    let words = name.split(|c: char| !c.is_ascii_alphanumeric() && c != '-' && c != '.');
    Vec::from_iter(words.filter(|word| !word.is_empty())).join("-").to_lowercase()
}

pub fn parse_signal(text: &str) -> Result<i32, String> {
    let name = text.to_ascii_uppercase();
    let name = name.strip_prefix("SIG").unwrap_or(&name);
    let mut all = SIGNALS.split_whitespace().zip(1..);
    let found = all.find(|(known, number)| *known == name || digits(name) == Some(*number));
    found.map(|(_, number)| number).ok_or_else(|| format!("{text:.40?} is no signal"))
}

pub fn signal_name(number: i32) -> String {
    let found = SIGNALS.split_whitespace().zip(1..).find(|(_, known)| *known == number);
    found.map_or(format!("signal {number}"), |(name, _)| format!("SIG{name}"))
}
