//! Spans of time, in seconds.

use crate::digits;

const USAGE: &str =
    "write MINUTES, MINUTES:SECONDS, HOURS:MINUTES:SECONDS or DAYS-HOURS[:MINUTES[:SECONDS]]";

/// In the forms of `--time`, to the second.
pub fn parse_span(text: &str) -> Result<u64, &'static str> {
    let (days, clock) =
        text.split_once('-').map_or((None, text), |(days, clock)| (Some(days), clock));
    let number = |text: &str| digits::<u32>(text).map(u64::from).ok_or(USAGE);
    let parts: Vec<u64> = clock.splitn(4, ':').map(number).collect::<Result<_, _>>()?;
    let (hours, minutes, seconds) = match (days, &parts[..]) {
        (None, &[minutes]) => (0, minutes, 0),
        (None, &[minutes, seconds]) => (0, minutes, seconds),
        (Some(_), &[hours]) => (hours, 0, 0),
        (Some(_), &[hours, minutes]) => (hours, minutes, 0),
        (_, &[hours, minutes, seconds]) => (hours, minutes, seconds),
        _ => return Err(USAGE),
    };
    let span = ((days.map_or(Ok(0), number)? * 24 + hours) * 60 + minutes) * 60 + seconds;
    if span > berth_model::limits::DURATION.as_secs() {
        return Err("it is more than 100 years");
    }
    Ok(span)
}

/// Rounded up to minutes. `None` is no limit.
pub fn parse_limit(text: &str) -> Result<Option<u64>, &'static str> {
    if ["unlimited", "infinite", "-1"].iter().any(|word| text.eq_ignore_ascii_case(word)) {
        return Ok(None);
    }
    Ok(Some(parse_span(text)?.next_multiple_of(60)).filter(|seconds| *seconds > 0))
}

/// As `squeue` prints it: `6:00`, `1:30:00`, `1-02:00:00`.
pub fn short(seconds: u64) -> String {
    match seconds {
        ..3600 => format!("{}:{:02}", seconds / 60, seconds % 60),
        3600..86_400 => format!("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60),
        _ => long(seconds),
    }
}

/// As `sacct` and `scontrol` print it: `00:06:00`, `1-02:00:00`.
pub fn long(seconds: u64) -> String {
    let clock = format!("{:02}:{:02}:{:02}", seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
    match seconds / 86_400 {
        0 => clock,
        days => format!("{days}-{clock}"),
    }
}

/// CPU time, which under an hour has its milliseconds: `01:05.250`.
pub fn of_cpu(millis: u64) -> String {
    match millis {
        1..3_600_000 => {
            format!("{:02}:{:02}.{:03}", millis / 60_000, millis / 1000 % 60, millis % 1000)
        }
        _ => long(millis / 1000),
    }
}
