//! Whether any node could hold a pod, were that node empty: for a warning at submission.

use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_ledger::{Ledger, ViewFeed};
use berth_lifecycle::feed::Interest;
use berth_model::amounts::format_amount;
use berth_model::changes::NodeState;
use berth_model::error::{FieldError, Warning};
use berth_model::node::{NodeId, NodeSpec};
use berth_model::object::Object;
use berth_model::reason::counted;
use berth_model::shape::{FitKey, Shape};
use berth_model::{HashMap, HashSet, limits};
use tokio::sync::{Mutex, MutexGuard};

use crate::error::ApiError;

/// A copy this old may say that a pod fits. Only a fresh one may say that it does not.
const TRUSTED_FOR: Duration = Duration::from_secs(10);

struct EmptyNode {
    /// With no pods, and without what may pass, or what a rule may tolerate.
    state: NodeState,
    spec: Arc<NodeSpec>,
}

impl EmptyNode {
    fn of(node: NodeState) -> Self {
        let spec = NodeSpec {
            cordoned: false,
            is_not_ready: false,
            taints: Vec::new(),
            ..NodeSpec::clone(&node.spec)
        };
        let state =
            NodeState { id: node.id, spec: Arc::new(spec), usage: node.usage.without_pods() };
        Self { state, spec: node.spec }
    }
}

struct View {
    feed: ViewFeed,
    nodes: HashMap<NodeId, EmptyNode>,
    /// When the last reading began.
    read_at: Option<Instant>,
}

pub struct EmptyNodes(Mutex<View>);

/// The first pod of each of a request's shapes.
#[derive(Default)]
pub struct ShapesToCheck {
    seen: HashSet<FitKey>,
    /// Each with its warning, whose cause is yet to be written.
    shapes: Vec<(Arc<Shape>, Warning)>,
}

impl ShapesToCheck {
    pub fn add(&mut self, object: &Object) {
        if let Some((pod, _)) = object.pod()
            && pod.node.is_none()
            && pod.outcome.is_none()
            && self.shapes.len() < limits::WARNINGS
            && self.seen.insert(pod.shape.fit_key())
        {
            let warning = FieldError::new("", "").in_object(object.index, &object.key);
            self.shapes.push((pod.shape.clone(), warning));
        }
    }
}

impl View {
    fn could_hold(&self, shape: &Shape) -> bool {
        self.nodes.values().any(|node| shape.might_fit(&node.state))
    }

    fn why_none_could_hold(&self, shape: &Shape) -> String {
        let states = self.nodes.values().map(|node| &node.state);
        let matching =
            Vec::from_iter(states.filter(|node| shape.constraints.check(&node.spec).is_ok()));
        if matching.is_empty() {
            return "none has the name, labels, GPU model or account that it asks for".to_owned();
        }
        let cards = shape.cards.iter().map(|request| request.count as usize).max().unwrap_or(0);
        let most_cards = matching.iter().map(|node| node.usage.present_cards()).max().unwrap_or(0);
        if cards > most_cards {
            return format!(
                "it asks for {}, and the most that one has is {most_cards}",
                counted(cards, "GPU")
            );
        }
        for (resource, amount) in shape.resources.iter() {
            let most = matching
                .iter()
                .map(|node| node.usage.free(resource).unwrap_or(i128::MAX))
                .max()
                .unwrap_or(0);
            if amount > most {
                let [amount, most] = [amount, most].map(|amount| format_amount(resource, amount));
                return format!(
                    "it asks for {amount} of {resource}, and the most that one has is {most}"
                );
            }
        }
        "none has all that it asks for, or cards with that much memory".to_owned()
    }
}

impl EmptyNodes {
    pub fn new(ledger: &Ledger) -> Self {
        Self(Mutex::new(View { feed: ledger.feed(), nodes: HashMap::default(), read_at: None }))
    }

    /// Requests that come during one reading share the next.
    async fn view_unless(
        &self,
        is_enough: impl Fn(&View) -> bool,
    ) -> Result<MutexGuard<'_, View>, ApiError> {
        let asked_at = Instant::now();
        let mut view = self.0.lock().await;
        let is_usable =
            |at: Instant| at > asked_at || (at.elapsed() < TRUSTED_FOR && is_enough(&view));
        if !view.read_at.is_some_and(is_usable) {
            let began = Instant::now();
            let changes = view.feed.next(Interest::Counting).await?;
            view.nodes.retain(|id, _| !changes.reset && !changes.removed_nodes.contains(id));
            view.nodes.extend(changes.nodes.into_iter().map(|node| (node.id, EmptyNode::of(node))));
            view.read_at = Some(began);
        }
        Ok(view)
    }

    /// The pods are queued already, so a failure here costs only the warnings. A cluster with no
    /// nodes at all gets none: its nodes are yet to come.
    pub async fn warnings(&self, ShapesToCheck { shapes, .. }: ShapesToCheck) -> Vec<Warning> {
        if shapes.is_empty() {
            return Vec::new();
        }
        let view =
            self.view_unless(|view| shapes.iter().all(|(shape, _)| view.could_hold(shape))).await;
        let Some(view) = view.ok().filter(|view| !view.nodes.is_empty()) else { return Vec::new() };
        let unfit = shapes.into_iter().filter(|(shape, _)| !view.could_hold(shape));
        let explain = |(shape, mut warning): (Arc<Shape>, Warning)| {
            let why = view.why_none_could_hold(&shape);
            warning.error.cause = format!("will wait, since no node could hold it: {why}");
            warning
        };
        unfit.map(explain).collect()
    }

    /// Why fewer than `count` nodes could each hold one of this shape, if that is so.
    pub async fn why_too_few(
        &self,
        shape: &Shape,
        count: usize,
    ) -> Result<Option<String>, ApiError> {
        let holders = |view: &View| {
            view.nodes.values().filter(|node| shape.might_fit(&node.state)).take(count).count()
        };
        let view = self.view_unless(|view| holders(view) == count).await?;
        Ok(match holders(&view) {
            found if found == count || view.nodes.is_empty() => None,
            0 => Some(format!("no node could hold it: {}", view.why_none_could_hold(shape))),
            found => Some(format!("it needs {count} nodes, and only {found} could hold it")),
        })
    }

    /// Whether `count` nodes that now take pods could each hold one of this shape.
    pub async fn are_enough(&self, shape: &Shape, count: usize) -> Result<bool, ApiError> {
        let view = self.view_unless(|_| false).await?;
        let could_take = |node: &&EmptyNode| {
            shape.might_fit_in(&node.state.usage) && shape.constraints.check(&node.spec).is_ok()
        };
        Ok(view.nodes.values().filter(could_take).take(count).count() == count)
    }
}
