//! Sets of completion indexes, written as Slurm and Kubernetes write them: `0-3,7`.

use serde::{Deserialize, Serialize};

use crate::limits;

/// Inclusive ranges, in order, that neither overlap nor touch.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Indexes(Vec<(u32, u32)>);

impl Indexes {
    pub fn count(&self) -> u32 {
        self.0.iter().map(|(first, last)| last - first + 1).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The index that has `position` others before it.
    pub fn nth(&self, mut position: u32) -> Option<u32> {
        for (first, last) in &self.0 {
            if position <= last - first {
                return Some(first + position);
            }
            position -= last - first + 1;
        }
        None
    }

    pub fn contains(&self, index: u32) -> bool {
        let range = self.0.get(self.0.partition_point(|(_, last)| *last < index));
        range.is_some_and(|(first, _)| *first <= index)
    }

    pub fn iter(&self) -> impl Iterator<Item = u32> {
        self.0.iter().flat_map(|(first, last)| *first..=*last)
    }

    pub fn insert(&mut self, index: u32) {
        self.insert_range(index, index);
    }

    fn insert_range(&mut self, first: u32, last: u32) {
        let start = self.0.partition_point(|(_, end)| end + 1 < first);
        let end = self.0.partition_point(|(begin, _)| *begin <= last + 1);
        let touched = self.0[start..end].iter();
        let merged = touched.fold((first, last), |all, one| (all.0.min(one.0), all.1.max(one.1)));
        self.0.splice(start..end, [merged]);
    }
}

impl std::str::FromStr for Indexes {
    type Err = String;

    /// Also takes a step, as in `1-7:2`.
    fn from_str(text: &str) -> Result<Self, String> {
        let number = |digits: &str| {
            let parsed = digits.trim().parse::<i32>().ok().and_then(|n| u32::try_from(n).ok());
            parsed.ok_or("write indexes from 0 to 2147483647, such as 0-29, 1,3,8 or 0-100:10")
        };
        let mut indexes = Self::default();
        let mut ranges = 0;
        for part in text.split(',') {
            let (range, step) = part.split_once(':').unwrap_or((part, "1"));
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let (first, last, step) = (number(first)?, number(last)?, number(step)?);
            if first > last || step == 0 {
                return Err(format!("the range {first}-{last}:{step} has no index"));
            }
            ranges += if step == 1 { 1 } else { (last - first) / step + 1 };
            if ranges > limits::INDEX_RANGES {
                return Err(format!("has more than {} separate ranges", limits::INDEX_RANGES));
            }
            if step == 1 {
                indexes.insert_range(first, last);
            } else {
                for index in (first..=last).step_by(step as usize) {
                    indexes.insert(index);
                }
            }
        }
        match indexes.count() {
            ..=limits::JOB_COMPLETIONS => Ok(indexes),
            count => Err(format!("has {count} indexes; the limit is {}", limits::JOB_COMPLETIONS)),
        }
    }
}

impl std::fmt::Display for Indexes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        for (position, (first, last)) in self.0.iter().enumerate() {
            write!(f, "{}{first}", if position == 0 { "" } else { "," })?;
            if last > first {
                write!(f, "-{last}")?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn every_set_of_small_indexes_is_listed_and_read_back() {
        for bits in 1u32..1 << 9 {
            let expected: BTreeSet<u32> = (0..9).filter(|index| bits >> index & 1 == 1).collect();
            let mut indexes = Indexes::default();
            for index in [4, 0, 8, 2, 6, 3, 7, 1, 5, 4].into_iter().filter(|n| expected.contains(n))
            {
                indexes.insert(index);
            }
            assert!((0..).map_while(|n| indexes.nth(n)).eq(expected.iter().copied()));
            assert_eq!(indexes.count() as usize, expected.len());
            assert_eq!(indexes.to_string().parse(), Ok(indexes));
        }
    }

    #[test]
    fn steps_and_overlaps_are_read_and_nonsense_is_refused() {
        assert_eq!("9, 1-7:3,2-3,2".parse::<Indexes>().unwrap().to_string(), "1-4,7,9");
        for text in ["", "3-1", "1-", "-1", "a", "0-9:0", "0-2147483647", "0-2000000000:2"] {
            assert!(text.parse::<Indexes>().is_err(), "{text}");
        }
    }
}
