//! Checks a log that pods write themselves, and that no restore can undo, with none of Berth's code.

use std::collections::{BTreeMap, BTreeSet};

use super::history::{Submission, ensure};

/// A pod's shell script. It skips its sleep once the file `hurry` exists.
pub fn script(pod: &str, seconds: u32) -> String {
    format!(
        "trap 'echo stop {pod} >>log; exit 1' TERM
         echo start {pod} $NODE $NVIDIA_VISIBLE_DEVICES >>log
         [ -e hurry ] || {{ sleep {seconds} & wait; }}
         trap '' TERM; echo end {pod} >>log"
    )
}

/// Call once all work has finished. A pod whose end a restore has undone may run again, and so may all of
/// its gang.
pub fn check(submissions: &[Submission], log: &str) -> Result<(), String> {
    let submission_of: BTreeMap<&str, &Submission> = submissions
        .iter()
        .flat_map(|submission| submission.pods.iter().map(move |pod| (&**pod, submission)))
        .collect();
    let mut running = BTreeMap::new();
    let mut ended = BTreeSet::new();
    for line in log.lines() {
        match line.split(' ').collect::<Vec<_>>()[..] {
            ["start", pod, node, cards] if submission_of.contains_key(pod) => {
                let cards: BTreeSet<_> = cards.split(',').map(|card| (node, card)).collect();
                ensure(cards.len() == submission_of[pod].cards, format!("{pod} got {cards:?}"))?;
                let earlier = running.insert(pod, cards.clone());
                ensure(earlier.is_none(), format!("{pod} ran twice at once"))?;
                for card in cards {
                    let users = running.iter().filter(|(_, used)| used.contains(&card));
                    let used: u32 = users.map(|(pod, _)| submission_of[pod].milli_of_each).sum();
                    ensure(used <= 1000, format!("{pod} overcommitted {card:?}"))?;
                }
            }
            ["end", pod] if running.remove(pod).is_some() => {
                ended.insert(pod);
            }
            ["stop", pod] => {
                let was_running = running.remove(pod).is_some();
                ensure(!was_running || submission_of[pod].is_gang, format!("{pod} was stopped"))?;
            }
            _ => return Err(format!("{line:?} makes no sense")),
        }
    }
    ensure(running.is_empty(), format!("{:?} were killed", running.keys()))?;
    let mut acknowledged = submissions
        .iter()
        .filter(|submission| submission.is_acknowledged)
        .flat_map(|submission| &submission.pods);
    acknowledged
        .find(|pod| !ended.contains(pod.as_str()))
        .map_or(Ok(()), |pod| Err(format!("{pod} was lost")))
}

#[test]
fn the_check_catches_each_kind_of_wrong_log() {
    let problem_in = |log: &str| {
        let both = Submission {
            pods: vec!["a".to_owned(), "b".to_owned()],
            cards: 1,
            milli_of_each: 600,
            is_gang: false,
            is_limited: false,
            is_acknowledged: true,
        };
        check(&[both], &log.replace("; ", "\n")).err().unwrap_or_default()
    };
    assert_eq!(problem_in("start a n x; start b m x; end a; end b; start a m x; end a"), "");
    for (log, words) in [
        ("start a n x; start b n x", "overcommitted"),
        ("start a n x; start a m x", "twice at once"),
        ("start a n x,y", "got"),
        ("start a n x; end a; start b n x", "killed"),
        ("start a n x; stop a", "stopped"),
        ("start a n x; end a", "b was lost"),
        ("start c n x", "no sense"),
    ] {
        crate::support::assert_mentions(&problem_in(log), &[words]);
    }
}
