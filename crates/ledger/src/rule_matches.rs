//! Which rules match each unfinished pod now.

use berth_model::labels::Labels;
use berth_model::pod::PodUid;

use crate::error::Step;
use crate::journal::{self, PodsWanted, Position};
use crate::json::from_json;
use crate::sql::column;
use crate::{Ledger, Result};

/// Follows the journal for changes to rules and labels. Matches are in the pod's row, so a
/// deletion needs no event.
pub struct RuleWatch {
    ledger: Ledger,
    position: Option<Position>,
}

pub struct PodEvents {
    /// The rules changed, or events were missed: look at every pod.
    pub all: bool,
    /// Lists each pod once, however often it was written. Applying a pod unchanged is no event.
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

    /// Acknowledges `events`. Until then, [`RuleWatch::events`] returns them again.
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

pub(crate) fn split_rules(joined: &str) -> Vec<String> {
    joined.split_terminator(',').map(str::to_owned).collect()
}

impl Ledger {
    pub fn watch_rule_matches(&self) -> RuleWatch {
        RuleWatch { ledger: self.clone(), position: None }
    }

    /// Up to `limit` unfinished pods in UID order, after `after`, limited to `among` if given.
    pub async fn labelled_pods(
        &self,
        among: Option<&[PodUid]>,
        after: PodUid,
        limit: usize,
    ) -> Result<Vec<LabelledPod>> {
        let among = among.map(|uids| column(uids, |uid| uid.0));
        let rows = sqlx::query!(
            "SELECT uid, namespace, labels, matching_rules FROM pods
             WHERE outcome IS NULL AND ($1::uuid[] IS NULL OR uid = ANY ($1)) AND uid > $2 ORDER BY uid LIMIT $3",
            among.as_deref(),
            after.0,
            limit as i64,
        )
        .fetch_all(&self.pool)
        .await
        .step("reading pods' labels")?;
        rows.into_iter()
            .map(|row| {
                Ok(LabelledPod {
                    uid: PodUid(row.uid),
                    namespace: row.namespace,
                    labels: from_json(&row.labels)?,
                    matching: split_rules(&row.matching_rules),
                })
            })
            .collect()
    }

    pub async fn set_matching_rules(&self, pods: &[LabelledPod]) -> Result<()> {
        sqlx::query!(
            "WITH locked AS (SELECT uid FROM pods WHERE uid = ANY ($1) ORDER BY uid FOR NO KEY UPDATE)
             UPDATE pods SET matching_rules = new.rules
             FROM locked JOIN unnest($1::uuid[], $2::text[]) AS new (uid, rules) USING (uid) WHERE pods.uid = new.uid",
            &column(pods, |pod| pod.uid.0),
            &column(pods, |pod| pod.matching.join(",")),
        )
        .execute(&self.pool)
        .await
        .step("recording which rules match")?;
        Ok(())
    }
}
