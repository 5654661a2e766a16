//! Which rules match each unfinished pod now.

use berth_model::labels::Labels;
use berth_model::pod::PodUid;
use uuid::Uuid;

use crate::books::column;
use crate::error::{Step, from_json};
use crate::journal::{self, PodsWanted, Position};
use crate::{Ledger, Result};

/// Follows the journal for what can change a match. A deleted pod takes its matches with it.
pub struct RuleWatch {
    ledger: Ledger,
    position: Option<Position>,
}

pub struct PodEvents {
    /// The rules changed, or events were missed: look at every pod.
    pub all: bool,
    /// Each once, however often it was written. Applying a pod unchanged is no event.
    pub added_or_updated: Vec<PodUid>,
    position: Position,
}

impl RuleWatch {
    pub async fn events(&self) -> Result<PodEvents> {
        let unseen = journal::unseen(
            &self.ledger.pool,
            self.position.as_ref(),
            &[],
            PodsWanted::AddedOrEdited,
        )
        .await?;
        let all = unseen.touched.everything || unseen.touched.rules;
        Ok(PodEvents {
            all,
            added_or_updated: unseen.pods.into_iter().map(PodUid).collect(),
            position: unseen.position,
        })
    }

    /// Until this is called, the same events are given again.
    pub fn handled(&mut self, events: PodEvents) {
        self.position = Some(events.position);
    }
}

pub struct LabelledPod {
    pub uid: PodUid,
    pub namespace: String,
    pub labels: Labels,
    pub matching: Vec<String>,
}

pub(crate) fn rule_list(joined: &str) -> Vec<String> {
    joined.split_terminator(',').map(str::to_owned).collect()
}

impl Ledger {
    pub fn watch_rule_matches(&self) -> RuleWatch {
        RuleWatch { ledger: self.clone(), position: None }
    }

    /// Up to `limit` unfinished pods in UID order, after `after`, and only those `among` if given.
    pub async fn labelled_pods(
        &self,
        among: Option<&[PodUid]>,
        after: PodUid,
        limit: usize,
    ) -> Result<Vec<LabelledPod>> {
        let rows: Vec<(Uuid, String, String, String)> = sqlx::query_as(
            "SELECT uid, namespace, labels, matching_rules FROM pods
             WHERE outcome IS NULL AND ($1::uuid[] IS NULL OR uid = ANY ($1)) AND uid > $2 ORDER BY uid LIMIT $3",
        )
        .bind(among.map(|uids| column(uids, |uid| uid.0)))
        .bind(after.0)
        .bind(limit as i64)
        .fetch_all(&self.pool)
        .await
        .step("reading pods' labels")?;
        let pod = |(uid, namespace, labels, matching): (_, _, String, String)| {
            Ok(LabelledPod {
                uid: PodUid(uid),
                namespace,
                labels: from_json(&labels)?,
                matching: rule_list(&matching),
            })
        };
        rows.into_iter().map(pod).collect()
    }

    pub async fn set_matching_rules(&self, pods: &[LabelledPod]) -> Result<()> {
        sqlx::query(
            "WITH locked AS (SELECT uid FROM pods WHERE uid = ANY ($1) ORDER BY uid FOR NO KEY UPDATE)
             UPDATE pods SET matching_rules = new.rules
             FROM locked JOIN unnest($1::uuid[], $2::text[]) AS new (uid, rules) USING (uid) WHERE pods.uid = new.uid",
        )
        .bind(column(pods, |pod| pod.uid.0))
        .bind(column(pods, |pod| pod.matching.join(",")))
        .execute(&self.pool)
        .await
        .map(drop)
        .step("recording which rules match")
    }
}
