//! Whose call this is, and which of its pods are followed in its trace.

use berth_model::access::Caller;
use berth_model::request::Publication;
use berth_model::limits;
use berth_runtime::trace::Span;

pub struct Origin {
    pub caller: Caller,
    pub is_kubernetes: bool,
    traceparent: Option<String>,
    /// One object in this many is followed.
    stride: usize,
}

impl Origin {
    /// The current span becomes the parent of whatever happens to the pods later.
    pub fn of(publication: &Publication) -> Self {
        let span = Span::current();
        Self {
            caller: publication.caller.clone(),
            is_kubernetes: false,
            traceparent: span.traceparent().filter(|_| span.is_exported()),
            stride: publication.documents.div_ceil(limits::PODS_TRACED).max(1),
        }
    }

    pub fn of_kubernetes() -> Self {
        Self {
            caller: Caller::administrator("kubernetes"),
            is_kubernetes: true,
            traceparent: None,
            stride: 1,
        }
    }

    /// For the object at `index` in the call.
    pub fn trace_of(&self, index: usize) -> Option<&str> {
        self.traceparent.as_deref().filter(|_| index.is_multiple_of(self.stride))
    }
}
