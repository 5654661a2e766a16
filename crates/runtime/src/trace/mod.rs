//! Spans, and their context as the W3C `traceparent` text that travels in headers and is stored
//! with pods.

mod export;

use std::borrow::Cow;
use std::collections::HashMap;
use std::time::SystemTime;

pub use export::{Tracing, is_exporting};
use opentelemetry::propagation::TextMapPropagator;
pub use opentelemetry::trace::SpanKind;
use opentelemetry::trace::{FutureExt, Link, Status, TraceContextExt, Tracer};
use opentelemetry::{Context, KeyValue, Value, global};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use tracing::Instrument;

pub const HEADER: &str = "traceparent";

/// A span of this process, or the context of another's. With neither, a child starts a new trace.
#[derive(Clone, Default)]
pub struct Span(Context);

impl Span {
    pub fn current() -> Self {
        Self(Context::current())
    }

    /// Text that is not valid counts as no parent.
    pub fn from_traceparent(text: &str) -> Self {
        let carrier = HashMap::from([(HEADER.to_owned(), text.to_owned())]);
        Self(TraceContextPropagator::new().extract_with_context(&Context::new(), &carrier))
    }

    pub fn traceparent(&self) -> Option<String> {
        let mut carrier = HashMap::new();
        TraceContextPropagator::new().inject_context(&self.0, &mut carrier);
        carrier.remove(HEADER)
    }

    pub fn trace_id(&self) -> Option<String> {
        let span = self.0.span();
        span.span_context().is_valid().then(|| span.span_context().trace_id().to_string())
    }

    /// Whether the span will reach a collector.
    pub fn is_exported(&self) -> bool {
        is_exporting() && self.0.span().span_context().is_sampled()
    }

    /// The child ends when its last clone is dropped.
    pub fn child(&self, name: impl Into<Cow<'static, str>>, kind: SpanKind) -> Self {
        let tracer = global::tracer("berth");
        Self(self.0.with_span(
            tracer.span_builder(name).with_kind(kind).start_with_context(&tracer, &self.0),
        ))
    }

    /// A child that began at `start`: work done for a batch is added to each pod's trace afterwards.
    pub fn backdated_child<'a>(
        &self,
        name: &'static str,
        start: SystemTime,
        links: impl IntoIterator<Item = &'a Self>,
    ) -> Self {
        let links = links
            .into_iter()
            .map(|other| Link::with_context(other.0.span().span_context().clone()));
        let tracer = global::tracer("berth");
        let builder = tracer.span_builder(name).with_start_time(start).with_links(links.collect());
        Self(self.0.with_span(builder.start_with_context(&tracer, &self.0)))
    }

    pub fn end_at(&self, end: SystemTime) {
        self.0.span().end_with_timestamp(end);
    }

    pub fn set(&self, key: &'static str, value: impl Into<Value>) -> &Self {
        self.0.span().set_attribute(KeyValue::new(key, value));
        self
    }

    pub fn fail(&self, why: impl ToString) {
        self.0.span().set_status(Status::error(why.to_string()));
    }

    /// Makes this the current span of `work`, and puts its trace id in what `work` logs.
    pub fn instrument<F: Future>(&self, work: F) -> impl Future<Output = F::Output> + use<F> {
        work.with_context(self.0.clone()).instrument(self.log_span())
    }

    /// The log span has the highest level, so that no filter shows a line but hides its trace id.
    pub fn log_span(&self) -> tracing::Span {
        self.trace_id()
            .map_or_else(tracing::Span::none, |trace_id| tracing::error_span!("trace", %trace_id))
    }
}
