//! An allocator's core and its feed, which the batches and the plugin's task share.

use berth_lifecycle::feed::Interest;
use berth_model::batch::GroupResult;
use berth_scheduler::allocator::{Core, Effect, Event, Options};

use super::ledger::Feed;
use super::network::Environment;

pub struct Placer {
    pub core: Core,
    pub feed: Feed,
}

impl Default for Placer {
    fn default() -> Self {
        let core = Core::new(Options { reservation_percent: 50.0, ..Options::default() });
        Self { core, feed: Feed::default() }
    }
}

impl Placer {
    pub fn catch_up(&mut self, env: &Environment) {
        self.core.step(Event::Changed(env.ledger.read(&mut self.feed, Interest::Allocating)));
    }

    /// `accepted` is empty for a plan that was not committed, or whose outcome is unknown.
    pub fn finish_batch(&mut self, accepted: Vec<bool>) -> Vec<GroupResult> {
        let mut results = Vec::new();
        for effect in self.core.step(Event::Committed(accepted)) {
            match effect {
                Effect::Reread { nodes, pods, reservations } => {
                    self.feed.invalidate_usage(nodes, Vec::new());
                    self.feed.invalidate_pods(pods);
                    self.feed.invalidate_reservations(reservations);
                }
                Effect::Answer(answer) => results = answer,
                Effect::Commit(_) => unreachable!("a batch has one commit"),
            }
        }
        results
    }
}
