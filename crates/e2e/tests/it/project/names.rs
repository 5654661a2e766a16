//! Keeps names out of the code that a reader would have to ask about.

use std::collections::BTreeSet;

use super::source::{rust_files, tokens};
use crate::support::tools::project_file;

/// Each has a replacement among the words of Kubernetes, Nomad or Slurm. Some other retired names
/// cannot be listed: the protobuf messages keep `Order`, `Printed` and `Verdict`, OpenTelemetry has
/// a `Link`, Raft has a `Term`, Slurm has a `Hold`, and the tests inject a `Fault`.
const RETIRED: &str = "
    own Around Asker Asking Badge Bid Books Candidacy Claim Contest Cue Deed Desk Errand Fact
    Fitting Grain Ground Guard Hopefuls Hunt Keeper Leads Lessons Line Loss Maker Manners Memo
    Neighbourhood NodeBook NodeFacts NodeUse Objection Office Orders Outlook Peers Post Premises
    Presence Promised Proof Prospect Realm Right Roster RunNews Said Scene Scribe Seat Sighting Site
    Standing Stirs Supplies Surroundings Survey Teller Tender Tenure Terms Thrift Turn
    Understood Unheard Unlent Upkeep Visit Wealth Whereabouts Wiring Wishes";

#[test]
fn no_retired_name_is_an_identifier() {
    let retired: BTreeSet<&str> = RETIRED.split_whitespace().collect();
    let crates = project_file("crates");
    let mut found = BTreeSet::new();
    for file in rust_files(&crates) {
        let source = std::fs::read_to_string(&file).unwrap();
        for name in tokens(&source).into_iter().filter(|token| retired.contains(token)) {
            found.insert(format!("{}: {name}", file.strip_prefix(&crates).unwrap().display()));
        }
    }
    assert!(found.is_empty(), "{found:#?}");
}
