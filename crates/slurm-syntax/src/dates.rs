//! Moments, as `--begin` and `--starttime` take them and as every command prints them.

use jiff::civil::{Date, Time};
use jiff::tz::TimeZone;
use jiff::{Timestamp, Zoned};

use crate::digits;

const USAGE: &str = "write YYYY-MM-DD[THH:MM[:SS]], HH:MM[:SS], now+2hours, today or tomorrow";
const UNITS: [(&str, i64); 5] =
    [("seconds", 1), ("minutes", 60), ("hours", 3600), ("days", 86_400), ("weeks", 604_800)];
const NAMED_HOURS: [(&str, i8); 5] =
    [("midnight", 0), ("elevenses", 11), ("noon", 12), ("fika", 15), ("teatime", 16)];

/// Which day a time with no date is on.
#[derive(Clone, Copy, PartialEq)]
pub enum Day {
    Today,
    Next,
}

fn offset(text: &str) -> Option<i64> {
    if text.is_empty() {
        return Some(0);
    }
    let (sign, rest) = text
        .strip_prefix('+')
        .map(|rest| (1, rest))
        .or(text.strip_prefix('-').map(|rest| (-1, rest)))?;
    let unit = rest.trim_start_matches(|c: char| c.is_ascii_digit());
    let count: u32 = digits(&rest[..rest.len() - unit.len()])?;
    let (_, seconds) = UNITS.iter().find(|(name, _)| name.starts_with(unit.trim()))?;
    Some(sign * i64::from(count) * seconds)
}

fn clock(text: &str) -> Option<Time> {
    if let Some((_, hour)) = NAMED_HOURS.iter().find(|(name, _)| *name == text) {
        return Time::new(*hour, 0, 0, 0).ok();
    }
    let (text, half) = match (text.strip_suffix("am"), text.strip_suffix("pm")) {
        (Some(text), _) => (text, Some(0)),
        (_, Some(text)) => (text, Some(12)),
        _ => (text, None),
    };
    let parts: Vec<i8> = text.trim().splitn(4, ':').map(digits).collect::<Option<_>>()?;
    let (hour, minute, second) = match parts[..] {
        [hour, minute] => (hour, minute, 0),
        [hour, minute, second] => (hour, minute, second),
        _ => return None,
    };
    Time::new(half.map_or(hour, |half| hour % 12 + half), minute, second, 0).ok()
}

fn date(text: &str, today: Date) -> Option<Date> {
    let numbers =
        |separators: &[char]| text.splitn(4, separators).map(digits).collect::<Option<Vec<i16>>>();
    let (year, month, day) =
        match (text, numbers(&['-']).as_deref(), numbers(&['/', '.']).as_deref()) {
            ("today", ..) => return Some(today),
            ("tomorrow", ..) => return today.tomorrow().ok(),
            (_, Some(&[year, month, day]), _) => (year, month, day),
            (_, _, Some(&[month, day])) => (today.year(), month, day),
            (_, _, Some(&[month, day, year @ ..100])) => (2000 + year, month, day),
            _ => return None,
        };
    Date::new(year, month.try_into().ok()?, day.try_into().ok()?).ok()
}

fn moment(text: &str, now: &Zoned, day: Day) -> Option<i64> {
    if let Some(rest) = text.strip_prefix("now") {
        return Some(now.timestamp().as_second() + offset(rest)?);
    }
    let today = now.date();
    let (date, time) = match (date(text, today), clock(text)) {
        (Some(date), _) => (date, Time::midnight()),
        (_, Some(time)) if day == Day::Next && time <= now.time() => (today.tomorrow().ok()?, time),
        (_, Some(time)) => (today, time),
        _ => {
            let (first, second) = text.rsplit_once(['t', ' ']).or(text.rsplit_once('-'))?;
            (date(first, today)?, clock(second)?)
        }
    };
    Some(date.to_datetime(time).to_zoned(now.time_zone().clone()).ok()?.timestamp().as_second())
}

/// In Unix seconds, from 1970 to 2106.
pub fn parse(text: &str, now: &Zoned, day: Day) -> Result<u32, &'static str> {
    moment(&text.to_lowercase(), now, day).and_then(|seconds| seconds.try_into().ok()).ok_or(USAGE)
}

/// `2027-01-11T09:00:00`, in `zone`.
pub fn format(seconds: i64, zone: &TimeZone) -> String {
    zone.to_datetime(Timestamp::from_second(seconds).unwrap_or_default()).to_string()
}
