//! Places one group under its queue's limit, or says what it waits for.

use berth_model::{Cause, Placement, QueueBook, Reason, Shape, WaitFor, format_amount, names};

use crate::Planner;

/// `need` of `members` together, or none.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub queue: &'a str,
    pub quota: &'a QueueBook,
    /// Oldest first.
    pub members: &'a [&'a Shape],
    pub need: usize,
    pub explain: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refused {
    pub wait_for: WaitFor,
    /// Given if it was asked for, or if it cost nothing to find.
    pub reason: Option<Reason>,
}

impl Planner {
    /// Books the group in the planner's view, and gives each chosen member's index and place.
    /// A refusal leaves the view as it was.
    pub fn place(&mut self, request: Request) -> Result<Vec<(usize, Placement)>, Refused> {
        self.cluster.settle();
        // What a share of memory counts for depends on the card, and so on which cards have room.
        let asks = || request.members.iter().flat_map(|shape| &shape.cards);
        let charge_varies = asks().any(|ask| ask.share.memory_mib.is_some())
            || asks().count() > request.members.len();
        if let Some(reason) = over_limit(request, self.cluster.card_mib) {
            return Err(Refused {
                wait_for: WaitFor { room: charge_varies, quota: true },
                reason: Some(reason),
            });
        }
        if let Some(placed) = self.place_within_limit(request) {
            return Ok(placed);
        }

        let limit_may_matter = !request.quota.limit.is_empty()
            && (charge_varies || request.members.len() > request.need);
        let reason = request.explain.then(|| {
            let by_limit = limit_may_matter.then(|| self.blocked_by_limit_alone(request)).flatten();
            by_limit.unwrap_or_else(|| match request.members {
                [shape] => self.explain(shape),
                _ => self.explain_gang(request),
            })
        });
        Err(Refused { wait_for: WaitFor { room: true, quota: limit_may_matter }, reason })
    }

    fn place_within_limit(&mut self, request: Request) -> Option<Vec<(usize, Placement)>> {
        let [shape] = request.members else { return self.place_gang(request) };
        let placement = self.choose(shape, gpu_budget(request.quota))?.placement;
        self.book(&placement);
        Some(vec![(0, placement)])
    }

    fn blocked_by_limit_alone(&mut self, request: Request) -> Option<Reason> {
        let placed =
            self.place_within_limit(Request { quota: &QueueBook::default(), ..request })?;
        let mut total = QueueBook::default();
        for (_, placement) in &placed {
            self.release(placement);
            total.add(placement);
        }
        let (resource, asked) = request.quota.exceeded(&total.used, 0)?;
        Some(limit_reason(request, resource, asked))
    }
}

pub(crate) fn gpu_budget(quota: &QueueBook) -> Option<i128> {
    quota.headroom(names::GPU).map(|headroom| headroom.max(0))
}

/// The sum of the `need` smallest of `amounts`.
pub(crate) fn least_total(amounts: impl Iterator<Item = i128>, need: usize) -> i128 {
    let mut amounts: Vec<i128> = amounts.collect();
    amounts.sort_unstable();
    amounts.into_iter().take(need).sum()
}

/// Whether even the cheapest members, on the largest cards, would pass a limit.
fn over_limit(request: Request, card_mib: u32) -> Option<Reason> {
    request.quota.limit.iter().find_map(|(resource, limit)| {
        let amounts = request.members.iter().map(|shape| match resource {
            names::GPU => shape.gpu_micros_on(card_mib),
            _ => shape.resources.get(resource),
        });
        let asked = least_total(amounts, request.need);
        let passes = asked > 0 && request.quota.used.get(resource) + asked > limit;
        passes.then(|| limit_reason(request, resource, asked))
    })
}

fn limit_reason(request: Request, resource: &str, asked: i128) -> Reason {
    let (limit, used) = (request.quota.limit.get(resource), request.quota.used.get(resource));
    let who =
        if request.need > 1 { format!("this gang of {}", request.need) } else { "this pod".into() };
    let outlook = if asked > limit { ", so the limit must be raised" } else { "" };
    let [limit, used, asked] = [limit, used, asked].map(|amount| format_amount(resource, amount));
    let queue = request.queue;
    let message = format!(
        "queue \"{queue}\" is limited to {limit} {resource}: {used} in use, and {who} needs {asked}{outlook}"
    );
    Reason::new(Cause::QueueLimit, message)
}
