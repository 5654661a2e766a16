//! Checks whether this machine is fit to be a node, and says what to mend. It changes nothing.

mod gateway;
mod gpus;
mod system;

use berth_settings::AgentSettings;
use serde::Serialize;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Ok,
    /// Pods run, but less well or less safely than they could.
    Warning,
    /// Some pods would fail, or the node would not join.
    Failure,
}

#[derive(Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub severity: Severity,
    pub message: String,
    /// Empty if all is well.
    pub remedy: String,
}

#[derive(Default)]
struct Findings(Vec<Finding>);

impl Findings {
    fn add(
        &mut self,
        check: &'static str,
        severity: Severity,
        message: impl ToString,
        remedy: impl ToString,
    ) {
        self.0.push(Finding {
            check,
            severity,
            message: message.to_string(),
            remedy: remedy.to_string(),
        });
    }

    fn ok(&mut self, check: &'static str, message: impl ToString) {
        self.add(check, Severity::Ok, message, "");
    }

    fn warn(&mut self, check: &'static str, message: impl ToString, remedy: impl ToString) {
        self.add(check, Severity::Warning, message, remedy);
    }

    fn fail(&mut self, check: &'static str, message: impl ToString, remedy: impl ToString) {
        self.add(check, Severity::Failure, message, remedy);
    }
}

/// Judges the machine as an agent with these settings, and this process's user, would find it.
pub async fn check_machine(settings: &AgentSettings) -> anyhow::Result<Vec<Finding>> {
    let state_dir = settings.state_dir.clone().map_or_else(crate::host::default_state_dir, Ok)?;
    let mut findings = Findings::default();
    let sample = gpus::check_cards(settings, &state_dir, &mut findings);
    gpus::check_cap(settings, &state_dir, &sample, &mut findings);
    gpus::check_containers(settings, &sample, &mut findings).await;
    system::check_cgroups(&mut findings);
    system::check_limits(&mut findings);
    gateway::check(settings, &mut findings);
    Ok(findings.0)
}
