//! Linux's signals, by name and in words.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::time::as_millis;

/// A shell, and Docker, give a process that a signal ended this exit code plus the signal's number.
const SIGNALLED: i32 = 128;
/// The same as Slurm's.
const DEFAULT_LEAD: Duration = Duration::from_secs(60);

/// The numbers are those of x86 and Arm.
const SIGNALS: [(i32, &str, &str); 17] = [
    (1, "HUP", "its terminal was closed"),
    (2, "INT", "it was interrupted"),
    (3, "QUIT", "it was told to quit"),
    (4, "ILL", "it ran an instruction that this CPU lacks"),
    (5, "TRAP", "it hit a breakpoint"),
    (6, "ABRT", "it aborted, as after a failed assertion"),
    (7, "BUS", "it had a bus error, as when shared memory is full"),
    (8, "FPE", "it had an arithmetic error, such as a division by zero"),
    (9, "KILL", "it was killed"),
    (10, "USR1", "it got a signal that it does not handle"),
    (11, "SEGV", "it had a segmentation fault"),
    (12, "USR2", "it got a signal that it does not handle"),
    (13, "PIPE", "it wrote to a closed pipe"),
    (14, "ALRM", "its alarm went off"),
    (15, "TERM", "it was terminated"),
    (24, "XCPU", "it passed its limit on CPU time"),
    (25, "XFSZ", "it passed its limit on a file's size"),
];

/// What an exit code means, if it stands for a signal.
pub fn explain_exit_code(code: i32) -> Option<String> {
    let (_, name, meaning) = SIGNALS.iter().find(|(number, ..)| SIGNALLED + number == code)?;
    Some(format!("{meaning} (SIG{name})"))
}

/// The signal that a pod gets before its time is up, and first when it is evicted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WarningSignal {
    pub number: i32,
    #[serde(with = "as_millis")]
    pub lead: Duration,
    /// It goes to the first process alone, which passes it on as it sees fit.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub is_for_first_process: bool,
}

impl std::str::FromStr for WarningSignal {
    type Err = &'static str;

    /// `[B:]SIGNAL[@SECONDS]`, with the signal by name or by number.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const USAGE: &str = "write a signal and the seconds before the limit, such as USR1@60";
        let is_for_first_process = text.starts_with("B:");
        let text = text.strip_prefix("B:").unwrap_or(text);
        let (name, lead) = match text.split_once('@') {
            Some((name, seconds)) => {
                (name, Duration::from_secs(seconds.parse::<u32>().or(Err(USAGE))?.into()))
            }
            None => (text, DEFAULT_LEAD),
        };
        let name = name.to_uppercase();
        let name = name.trim_start_matches("SIG");
        let found =
            SIGNALS.iter().find(|(number, known, _)| *known == name || name.parse() == Ok(*number));
        Ok(Self { number: found.ok_or(USAGE)?.0, lead, is_for_first_process })
    }
}
