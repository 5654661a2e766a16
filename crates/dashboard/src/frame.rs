//! The header and navigation that every page has.

use std::time::Duration;

use berth_model::access::{Caller, TokenRole};
use maud::{DOCTYPE, Markup, html};

use crate::parts::span;

/// A page whose figures are older than this says how old they are.
const FRESH_FOR: Duration = Duration::from_secs(5);

pub struct Viewer {
    pub caller: Caller,
    /// The value that each form must send back. `None` with a bearer token, which no other site can
    /// make a browser send.
    pub csrf: Option<String>,
}

impl Viewer {
    pub fn may_write(&self) -> bool {
        [TokenRole::Administrator, TokenRole::User].contains(&self.caller.role)
    }

    pub fn may_see(&self, namespace: &str) -> bool {
        self.caller.check_namespace(namespace).is_ok()
    }

    pub(crate) fn form(&self, action: &str, fields: Markup) -> Markup {
        html! {
            form method="post" action=(action) {
                @if let Some(csrf) = &self.csrf { input type="hidden" name="csrf" value=(csrf); }
                (fields)
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Section {
    Overview,
    Nodes,
    Queues,
    Reservations,
    Jobs,
    Pods,
    Submit,
}

pub struct Page {
    pub title: String,
    pub section: Option<Section>,
    pub body: Markup,
    pub is_live: bool,
    /// The age of the page's oldest figures.
    pub age: Duration,
}

impl Page {
    /// A page that refreshes itself.
    pub(crate) fn live(section: Section, title: impl Into<String>, body: Markup) -> Self {
        Self {
            title: title.into(),
            section: Some(section),
            body,
            is_live: true,
            age: Duration::ZERO,
        }
    }

    pub(crate) fn without_refresh(
        section: Option<Section>,
        title: impl Into<String>,
        body: Markup,
    ) -> Self {
        Self { title: title.into(), section, body, is_live: false, age: Duration::ZERO }
    }

    pub fn with_age(self, age: Duration) -> Self {
        Self { age, ..self }
    }

    pub fn render(&self, viewer: Option<&Viewer>) -> String {
        let sections = [
            (Section::Overview, "/", "Overview"),
            (Section::Nodes, "/nodes", "Cluster map"),
            (Section::Queues, "/queues", "Queues"),
            (Section::Reservations, "/reservations", "Reservations"),
            (Section::Jobs, "/jobs", "Jobs"),
            (Section::Pods, "/pods", "Pods"),
            (Section::Submit, "/submit", "Submit"),
        ];
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    title { (self.title) " · Berth" }
                    link rel="icon" href="/assets/icon.svg";
                    link rel="stylesheet" href="/assets/style.css";
                    script src="/assets/live.js" defer {}
                }
                body {
                    a.skip href="#main" { "Skip to the content" }
                    header {
                        a.brand href="/" { "Berth" }
                        @if let Some(viewer) = viewer {
                            nav aria-label="Sections" {
                                @for (section, url, name) in sections {
                                    @if section != Section::Submit || viewer.may_write() {
                                        a href=(url) aria-current=[(self.section == Some(section)).then_some("page")] { (name) }
                                    }
                                }
                            }
                            div.who {
                                span title=(viewer.caller.role.name()) { (viewer.caller.name) }
                                @if viewer.csrf.is_some() { (viewer.form("/logout", html! { button.plain { "Sign out" } })) }
                            }
                        }
                    }
                    p #connection role="status" {}
                    main #main data-live[self.is_live] {
                        (self.body)
                        @if self.age > FRESH_FOR { p.quiet { "These figures are from " (span(self.age.as_secs_f64())) " ago." } }
                    }
                }
            }
        };
        page.into_string()
    }
}
