//! Records each allocation as it commits, and checks the record, with none of Berth's code.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

/// The trigger is deferred to the commit, when the locks are held, so that the record is in the order of commits.
pub const RECORDER: &str = "
    CREATE TABLE witness (at bigserial, commit bigint, uid uuid, pod text, node bigint, cards json);
    CREATE FUNCTION witness() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        IF TG_OP = 'INSERT' THEN
            INSERT INTO witness (commit, uid, pod, node, cards)
            SELECT txid_current(), uid, name, NEW.node, NEW.grants::json FROM pods WHERE uid = NEW.pod;
        ELSE
            INSERT INTO witness (commit, uid) VALUES (txid_current(), OLD.pod);
        END IF;
        RETURN NULL;
    END $$;
    CREATE CONSTRAINT TRIGGER witness AFTER INSERT OR DELETE ON claims
        DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION witness()";
pub const RECORD: &str = "SELECT json_agg(witness ORDER BY at)::text FROM witness";

#[derive(Clone, Deserialize)]
pub struct Card {
    id: String,
}

/// An allocation, or a release if `pod` is `None`.
#[derive(Clone, Deserialize)]
pub struct Entry {
    commit: i64,
    uid: String,
    pod: Option<String>,
    node: Option<i64>,
    cards: Option<Vec<Card>>,
}

/// One `apply`, of pods that are alike and never evicted.
pub struct Submission {
    pub pods: Vec<String>,
    pub cards: usize,
    pub milli_of_each: u32,
    pub is_gang: bool,
    pub is_limited: bool,
    pub is_acknowledged: bool,
}

pub fn ensure(condition: bool, otherwise: String) -> Result<(), String> {
    if condition { Ok(()) } else { Err(otherwise) }
}

/// Call once all work has finished. `limit_milli` is what the limited pods may use together.
pub fn check(submissions: &[Submission], limit_milli: u32, record: &[Entry]) -> Result<(), String> {
    let submission_of: BTreeMap<&String, &Submission> = submissions
        .iter()
        .flat_map(|submission| submission.pods.iter().map(move |pod| (pod, submission)))
        .collect();
    let mut running = BTreeMap::new();
    let mut placed_by = BTreeMap::new();
    for entry in record {
        let Some(pod) = &entry.pod else {
            ensure(
                running.remove(&entry.uid).is_some(),
                format!("{} was released twice", entry.uid),
            )?;
            continue;
        };
        ensure(placed_by.insert(pod, entry.commit).is_none(), format!("{pod} was placed twice"))?;
        let Some(submission) = submission_of.get(pod) else {
            return Err(format!("{pod} was never submitted"));
        };
        let cards: BTreeSet<_> =
            entry.cards.iter().flatten().map(|card| (entry.node, &card.id)).collect();
        ensure(cards.len() == submission.cards, format!("{pod} got {} cards", cards.len()))?;
        running.insert(&entry.uid, (*submission, cards.clone()));
        for card in cards {
            let allocated: u32 = running
                .values()
                .filter(|(_, used)| used.contains(&card))
                .map(|(submission, _)| submission.milli_of_each)
                .sum();
            ensure(allocated <= 1000, format!("{pod} overcommitted {card:?}"))?;
        }
        let limited = running.values().filter(|(submission, _)| submission.is_limited);
        let used: u32 =
            limited.map(|(submission, _)| submission.milli_of_each * submission.cards as u32).sum();
        ensure(used <= limit_milli, format!("{pod} passed the limit"))?;
    }
    ensure(running.is_empty(), format!("{} allocations were never released", running.len()))?;
    for Submission { pods, is_gang, is_acknowledged, .. } in submissions {
        let commits: Vec<_> = pods.iter().filter_map(|pod| placed_by.get(pod)).collect();
        let is_whole = commits.len() == pods.len() || (commits.is_empty() && !is_acknowledged);
        ensure(is_whole, format!("some of {pods:?} were lost"))?;
        ensure(
            !is_gang || commits.windows(2).all(|two| two[0] == two[1]),
            format!("the gang {pods:?} was split"),
        )?;
    }
    Ok(())
}

#[test]
fn the_check_catches_each_kind_of_wrong_history() {
    let problem_in = |is_gang, limit, steps: &[(i64, &str, &str)]| {
        let entry = |&(commit, pod, card): &(i64, &str, &str)| Entry {
            commit,
            uid: pod.to_owned(),
            pod: (!card.is_empty()).then(|| pod.to_owned()),
            node: Some(1),
            cards: Some(vec![Card { id: card.to_owned() }]),
        };
        let pods = vec!["a".to_owned(), "b".to_owned()];
        let both = Submission {
            pods,
            cards: 1,
            milli_of_each: 600,
            is_gang,
            is_limited: true,
            is_acknowledged: true,
        };
        check(&[both], limit, &steps.iter().map(entry).collect::<Vec<_>>())
            .err()
            .unwrap_or_default()
    };
    let in_turn = [(1, "a", "x"), (2, "a", ""), (3, "b", "x"), (4, "b", "")];
    assert_eq!(problem_in(false, 600, &in_turn), "");
    for (found, word) in [
        (problem_in(true, 600, &in_turn), "split"),
        (problem_in(false, 600, &in_turn[..2]), "lost"),
        (problem_in(false, 600, &in_turn[..3]), "never released"),
        (problem_in(false, 2000, &[(1, "a", "x"), (2, "b", "x")]), "overcommitted"),
        (problem_in(false, 1000, &[(1, "a", "x"), (2, "b", "y")]), "limit"),
        (problem_in(false, 600, &[(1, "a", "x"), (2, "a", ""), (3, "a", "x")]), "twice"),
    ] {
        crate::support::assert_mentions(&found, &[word]);
    }
}
