//! The pages that ask for something, or say what went wrong.

use berth_api::Forecast;
use berth_model::reason::counted;

use maud::{Markup, html};

use crate::parts::*;

use crate::{Page, Section, Viewer};

const ROWS_SHOWN: usize = 200;
const EXAMPLE: &str = "apiVersion: v1
kind: Pod
metadata: {name: hello}
spec:
  restartPolicy: Never
  containers:
    - name: main
      command: [nvidia-smi]
      resources: {limits: {berth.dev/gpu-milli: 250}}";

/// `next` is where to go afterwards, and `sso_url` where single sign-on begins, if there is any.
pub fn login(problem: Option<&str>, next: &str, sso_url: Option<&str>) -> Page {
    let body = html! {
        section.narrow {
            h1 { "Sign in" }
            @if let Some(problem) = problem { p.trouble role="alert" { (problem) } }
            @if let Some(link) = sso_url { p { a.button href=(link) { "Use single sign-on" } } }
            form method="post" action="/login" {
                input type="hidden" name="next" value=(next);
                label { "Token" input type="password" name="token" required autofocus autocomplete="current-password"; }
                button.primary { "Sign in" }
            }
            p.quiet { "Or run " code { "berth dashboard" } ", which prints a link that signs you in." }
        }
    };
    Page::without_refresh(None, "Sign in", body)
}

pub fn problem(title: &str, message: &str) -> Page {
    Page::without_refresh(
        None,
        title,
        html! { section.narrow { h1 { (title) } p role="alert" { (message) } p { a href="/" { "Back to the overview" } } } },
    )
}

fn confirm(
    viewer: &Viewer,
    question: String,
    consequence: &str,
    back: String,
    verb: &str,
    fields: Markup,
) -> Page {
    let buttons = html! { (fields) div.actions { button.danger { (verb) } a.button href=(back) autofocus { "Cancel" } } };
    let form = viewer.form(&format!("{back}/{}", verb.to_lowercase()), buttons);
    Page::without_refresh(
        None,
        &question,
        html! { section.narrow { h1 { (question) } p { (consequence) } (form) } },
    )
}

/// The form sends `uid` back, so that a later pod of the same name is not deleted by mistake.
pub fn confirm_deletion(viewer: &Viewer, namespace: &str, name: &str, uid: &str) -> Page {
    let consequence =
        "It is stopped, and its output goes with it. A Job replaces a pod that it loses.";
    let fields = html! { input type="hidden" name="uid" value=(uid); };
    confirm(
        viewer,
        format!("Delete pod {namespace}/{name}?"),
        consequence,
        pod_url(namespace, name),
        "Delete",
        fields,
    )
}

pub fn confirm_drain(viewer: &Viewer, node: &str) -> Page {
    let consequence = "It is cordoned, and its pods are evicted with the rest of their gangs. They return to their queues, and start afresh.";
    let fields = html! { label.check { input type="checkbox" name="force" value="true"; "Also evict the pods that are not preemptible" } };
    confirm(viewer, format!("Drain node {node}?"), consequence, node_url(node), "Drain", fields)
}

/// The result of a dry run.
pub struct DryRun {
    /// Each object's kind and name, with what an apply would do to the object.
    pub results: Vec<(String, String)>,
    pub warnings: Vec<String>,
    pub forecast: Forecast,
}

fn hidden_rows_note(count: usize) -> Markup {
    html! { @if count > ROWS_SHOWN { p.quiet { "And " (count - ROWS_SHOWN) " more." } } }
}

fn dry_run_result(DryRun { results, warnings, forecast }: &DryRun) -> Markup {
    html! {
        @if !warnings.is_empty() { ul.warnings { @for warning in warnings { li { (badge(Tone::Waiting, "warning")) " " (warning) } } } }
        ul.chips { @for (object, result) in results.iter().take(ROWS_SHOWN) { li { (object) ": " (result) } } }
        (hidden_rows_note(results.len()))
        @if !forecast.pods.is_empty() {
            (table(&["New pod", "Queue", "Starts", "Where, or why it waits"], html! {
                @for pod in forecast.pods.iter().take(ROWS_SHOWN) {
                    tr { td { (pod.pod) } td { (pod.queue) } td { (time_until(pod.in_seconds)) } td.why { (pod.message.as_deref().or(pod.node.as_deref()).unwrap_or_default()) } }
                }
            }))
            (hidden_rows_note(forecast.pods.len()))
        }
        @if forecast.victims.is_empty() { p { "Nobody would be evicted." } } @else {
            h3 { (badge(Tone::Bad, &format!("{} would be evicted", counted(forecast.victims.len(), "pod")))) }
            (table(&["Victim", "Queue", "Node", "Why"], html! {
                @for victim in forecast.victims.iter().take(ROWS_SHOWN) {
                    tr { td { (pod_link(victim.pod.as_deref())) } td { (victim.queue) } td { (victim.node) } td.why { (victim.message) } }
                }
            }))
            (hidden_rows_note(forecast.victims.len()))
        }
    }
}

/// The Submit button sends the text of the dry run, whatever has been typed in the editor since.
pub fn submit(viewer: &Viewer, manifest: &str, outcome: Option<Result<DryRun, String>>) -> Page {
    let editor = html! {
        label { "Manifests, as YAML or JSON" textarea name="manifest" rows="14" required spellcheck="false" placeholder=(EXAMPLE) { "\n" (manifest) } }
        button.primary[!matches!(outcome, Some(Ok(_)))] { "Dry run" }
    };
    let body = html! {
        h1 { "Submit" }
        @match &outcome {
            Some(Err(problem)) => p.trouble role="alert" { "Nothing was applied. " (problem) },
            Some(Ok(dry_run)) => section.reason #tried {
                h2 { "What would happen" }
                (dry_run_result(dry_run))
                (viewer.form("/submit", html! {
                    input type="hidden" name="manifest" value=(manifest);
                    button.primary name="for_real" value="true" { "Submit" }
                }))
            },
            None => p { "A dry run changes nothing. It shows where the pods would go and whom they would evict, and then you can submit." },
        }
        section { (viewer.form("/submit", editor)) }
    };
    Page::without_refresh(Some(Section::Submit), "Submit", body)
}
