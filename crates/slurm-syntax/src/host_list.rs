//! Lists of nodes, such as `gpu[01-04,7],login`.

use crate::{digits, entries};

pub const HOSTS_MAX: usize = 200_000;
const NAME_BYTES_MAX: usize = 253;

fn too_many() -> String {
    format!("it names more than {HOSTS_MAX} hosts")
}

/// What stands between one pair of brackets, as at most `most` numbers.
fn numbers(ranges: &str, most: usize) -> Result<Vec<String>, String> {
    let mut all = Vec::new();
    for range in ranges.split(',') {
        let (low, high) = range.split_once('-').unwrap_or((range, range));
        let bounds = digits::<u64>(low).zip(digits::<u64>(high));
        let (first, last) = bounds
            .filter(|(first, last)| first <= last && low.len() <= NAME_BYTES_MAX)
            .ok_or_else(|| format!("{range:.40?} is no range of numbers"))?;
        if last - first >= (most - all.len()) as u64 {
            return Err(too_many());
        }
        all.extend((first..=last).map(|number| format!("{number:0width$}", width = low.len())));
    }
    Ok(all)
}

pub fn expand(text: &str) -> Result<Vec<String>, String> {
    let mut hosts = Vec::new();
    for mut entry in entries(text) {
        let room =
            HOSTS_MAX.checked_sub(hosts.len()).filter(|room| *room > 0).ok_or_else(too_many)?;
        let mut names = vec![String::new()];
        while !entry.is_empty() {
            let (literal, endings, rest) = match entry.split_once('[') {
                Some((literal, rest)) => {
                    let (ranges, rest) = rest.split_once(']').ok_or("a [ is not closed")?;
                    (literal, numbers(ranges, room / names.len())?, rest)
                }
                None => (entry, vec![String::new()], ""),
            };
            if literal.contains(']') {
                return Err("a ] has no [".to_owned());
            }
            let longest = |all: &[String]| all.iter().map(String::len).max().unwrap_or(0);
            if longest(&names) + literal.len() + longest(&endings) > NAME_BYTES_MAX {
                return Err(format!("a name is longer than {NAME_BYTES_MAX} characters"));
            }
            let with_endings = |name: &String| {
                Vec::from_iter(endings.iter().map(|end| format!("{name}{literal}{end}")))
            };
            names = names.iter().flat_map(with_endings).collect();
            entry = rest;
        }
        hosts.append(&mut names);
    }
    Ok(hosts)
}

/// A name's stem, and the digits at its end if they make a number.
type Parts<'a> = (&'a str, Option<(&'a str, u64)>);

fn split(name: &str) -> Parts<'_> {
    let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
    let end = &name[stem.len()..];
    digits(end).map_or((name, None), |number| (stem, Some((end, number))))
}

/// Keeps the order.
pub fn compress(hosts: &[impl AsRef<str>]) -> String {
    let hosts = Vec::from_iter(hosts.iter().map(|host| (host.as_ref(), split(host.as_ref()))));
    let alike =
        hosts.chunk_by(|(_, one), (_, next)| one.0 == next.0 && one.1.and(next.1).is_some());
    let entry = |hosts: &[(&str, Parts)]| {
        let [(_, (stem, _)), _, ..] = hosts else { return hosts[0].0.to_owned() };
        let mut ranges: Vec<(&str, &str, u64)> = Vec::new();
        for (end, number) in hosts.iter().filter_map(|(_, (_, end))| *end) {
            match ranges.last_mut() {
                Some((low, high, last))
                    if last.checked_add(1) == Some(number)
                        && format!("{number:0width$}", width = low.len()) == end =>
                {
                    (*high, *last) = (end, number);
                }
                _ => ranges.push((end, end, number)),
            }
        }
        let range = |(low, high, _): &(&str, &str, u64)| {
            if low == high { (*low).to_owned() } else { format!("{low}-{high}") }
        };
        format!("{stem}[{}]", Vec::from_iter(ranges.iter().map(range)).join(","))
    };
    Vec::from_iter(alike.map(entry)).join(",")
}

/// Puts `gpu9` before `gpu10`.
pub fn sort_key(name: &str) -> (String, Option<u64>) {
    let (stem, end) = split(name);
    (stem.to_owned(), end.map(|(_, number)| number))
}

/// A number for each node, as in `SLURM_TASKS_PER_NODE`: `2(x3),1`.
pub fn counts(numbers: &[u32]) -> String {
    let run = |run: &[u32]| match run.len() {
        1 => run[0].to_string(),
        count => format!("{}(x{count})", run[0]),
    };
    Vec::from_iter(numbers.chunk_by(PartialEq::eq).map(run)).join(",")
}
