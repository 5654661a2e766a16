//! `/reservations`: each Reservation on a time line.

use std::time::Duration;

use berth_model::amounts::format_amount;
use berth_model::reason::counted;
use berth_model::records::ReservationRecord;
use berth_model::time::{Timestamp, format_moment};
use maud::{Markup, html};

use crate::parts::*;
use crate::{Page, Section, Viewer};

const NODES_SHOWN: usize = 4;
/// So that a short Reservation can be seen beside a long one.
const WIDTH_MIN: f64 = 0.006;

struct TimeLine {
    from: Timestamp,
    until: Timestamp,
}

impl TimeLine {
    /// From a little before now to the end of the last Reservation.
    fn of(now: Timestamp, records: &[&ReservationRecord]) -> Self {
        let ends = records.iter().map(|record| record.reservation.end());
        let until = ends.fold(now + Duration::from_secs(60), Timestamp::max);
        Self { from: now - until.since(now) / 10, until }
    }

    fn position(&self, time: Timestamp) -> f64 {
        time.since(self.from).div_duration_f64(self.until.since(self.from))
    }

    fn bar(&self, record: &ReservationRecord) -> Markup {
        let reservation = &record.reservation;
        let start = self.position(reservation.start).min(1.0 - WIDTH_MIN);
        let width = (self.position(reservation.end()) - start).max(WIDTH_MIN);
        let class = if reservation.is_maintenance() { "borrowed" } else { "used" };
        html! {
            svg.bar.tall aria-hidden="true" {
                rect.free y="45%" width="100%" height="10%" {}
                @if reservation.end() > self.from { rect class=(class) x=(percent(start, 1.0)) y="15%" width=(percent(width, 1.0)) height="70%" {} }
                rect.limit x=(percent(self.position(record.now), 1.0)) width="2" height="100%" {}
            }
        }
    }
}

fn row(record: &ReservationRecord, line: &TimeLine) -> Markup {
    let reservation = &record.reservation;
    let each = reservation
        .resources
        .iter()
        .map(|(name, amount)| format!("{} {name}", format_amount(name, amount)));
    let tone = match record.state() {
        "Active" => Tone::Good,
        "Booked" => Tone::Waiting,
        "Short" => Tone::Bad,
        _ => Tone::Plain,
    };
    html! {
        tr {
            th scope="row" { (&*reservation.name) }
            td { (badge(tone, record.state())) @if record.missing > 0 { " " (record.missing) " missing" } }
            td.picture { (line.bar(record)) }
            td { (utc(&format_moment(reservation.start))) }
            td.n { (span(reservation.duration.as_secs_f64())) }
            td { @if let Some(queue) = &reservation.queue { (reservation.count) " × " (Vec::from_iter(each).join(", ")) " for " (queue_link(queue)) } @else { "maintenance" } }
            td {
                @for node in record.nodes.iter().take(NODES_SHOWN) { (node_link(node)) " " }
                @if record.nodes.len() > NODES_SHOWN { "and " (counted(record.nodes.len() - NODES_SHOWN, "more node")) }
            }
            td.n { (record.running) }
        }
    }
}

pub fn page(viewer: &Viewer, records: &[ReservationRecord]) -> Page {
    let mut records = Vec::from_iter(records);
    records
        .sort_by_key(|record| (record.reservation.end() <= record.now, record.reservation.start));
    let body = html! {
        h1 { "Reservations" }
        @if let Some(first) = records.first() {
            @let line = TimeLine::of(first.now, &records);
            section #reservations {
                (table(&["Name", "State", "Time line", "Starts", "#Lasts", "Room", "Nodes", "#Pods"], html! { @for record in &records { (row(record, &line)) } }))
                (legend(&[("used", "for a queue"), ("borrowed", "maintenance"), ("limit", "now")]))
                p.quiet { "The line ends at " (utc(&format_moment(line.until))) ". Until a Reservation is in use, its nodes may change." }
            }
        } @else {
            section.empty {
                h2 { "Nothing is reserved" }
                @if viewer.caller.is_administrator() {
                    p { code { "berth reserve NAME --queue QUEUE --count 4 --gpus 8 --duration 48h" } }
                } @else {
                    p { "An administrator can reserve room for a deadline or a course." }
                }
            }
        }
    };
    Page::live(Section::Reservations, "Reservations", body)
}
