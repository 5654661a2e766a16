//! Amounts of memory, in MiB.

use crate::digits;

const USAGE: &str = "write a whole number of MiB, or one with K, M, G or T, such as 1500M";

/// Rounded up.
pub fn parse_mib(text: &str) -> Result<u64, &'static str> {
    let unit = text.trim_start_matches(|c: char| c.is_ascii_digit());
    let count: u64 = digits(&text[..text.len() - unit.len()]).ok_or(USAGE)?;
    let mib = match &*unit.to_ascii_uppercase() {
        "K" | "KB" => Some(count.div_ceil(1024)),
        "" | "M" | "MB" => Some(count),
        "G" | "GB" => count.checked_mul(1 << 10),
        "T" | "TB" => count.checked_mul(1 << 20),
        _ => return Err(USAGE),
    };
    mib.filter(|mib| *mib < 1 << 40).ok_or("it is too large")
}

/// In the largest unit that keeps it whole.
pub fn format_mib(mib: u64) -> String {
    match mib {
        0 => "0".to_owned(),
        _ if mib.is_multiple_of(1 << 20) => format!("{}T", mib >> 20),
        _ if mib.is_multiple_of(1 << 10) => format!("{}G", mib >> 10),
        _ => format!("{mib}M"),
    }
}

/// As tables show it, where a half is written `1.50G`. No flag takes that.
pub fn show_mib(mib: u64) -> String {
    match mib % 1024 {
        512 if mib > 1024 => format!("{}.50G", mib >> 10),
        _ => format_mib(mib),
    }
}
