//! Takes OTLP, by HTTP and by gRPC on one port, and gives Zipkin's JSON, which is what the Jaeger
//! that conda-forge packages can read.

use std::sync::Arc;

use axum::Router;
use axum::body::Bytes;
use axum::routing::post;
use opentelemetry_proto::tonic::collector::trace::v1::trace_service_server::{
    TraceService, TraceServiceServer,
};
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTraceServiceRequest, ExportTraceServiceResponse,
};
use opentelemetry_proto::tonic::common::v1::KeyValue;
use opentelemetry_proto::tonic::common::v1::any_value::Value as Any;
use prost::Message;
use serde_json::{Map, Value, json};

#[derive(Clone)]
struct Relay(Arc<Receiver>);

type Receiver = dyn Fn(&[Value]) + Send + Sync;

pub fn routes(receive: impl Fn(&[Value]) + Send + Sync + 'static) -> Router {
    let relay = Relay(Arc::new(receive));
    let grpc = TraceServiceServer::new(relay.clone());
    let http =
        async move |body: Bytes| relay.pass_on(ExportTraceServiceRequest::decode(body).unwrap());
    Router::new()
        .route("/v1/traces", post(http))
        .route_service("/opentelemetry.proto.collector.trace.v1.TraceService/Export", grpc)
}

pub fn forward(zipkin: &str, spans: &[Value]) {
    let request = ureq::post(format!("{zipkin}/api/v2/spans")).config().proxy(None).build();
    if let Err(error) = request.content_type("application/json").send(json!(spans).to_string()) {
        eprintln!("Jaeger did not take {} spans: {error}", spans.len());
    }
}

#[tonic::async_trait]
impl TraceService for Relay {
    async fn export(
        &self,
        request: tonic::Request<ExportTraceServiceRequest>,
    ) -> tonic::Result<tonic::Response<ExportTraceServiceResponse>> {
        self.pass_on(request.into_inner());
        Ok(ExportTraceServiceResponse::default().into())
    }
}

fn tags(attributes: &[KeyValue]) -> Map<String, Value> {
    let text =
        |attribute: &KeyValue| match attribute.value.as_ref().and_then(|any| any.value.as_ref()) {
            Some(Any::StringValue(text)) => text.clone(),
            Some(Any::IntValue(number)) => number.to_string(),
            other => format!("{other:?}"),
        };
    attributes.iter().map(|attribute| (attribute.key.clone(), text(attribute).into())).collect()
}

impl Relay {
    /// Zipkin has no links, so they become the tag `links`.
    fn pass_on(&self, request: ExportTraceServiceRequest) {
        let mut spans = Vec::new();
        for source in request.resource_spans {
            let resource = tags(&source.resource.unwrap_or_default().attributes);
            for span in source.scope_spans.into_iter().flat_map(|scope| scope.spans) {
                let mut tags = tags(&span.attributes);
                tags.extend(resource.clone());
                let links: Vec<String> =
                    span.links.iter().map(|link| hex::encode(&link.trace_id)).collect();
                if !links.is_empty() {
                    tags.insert("links".to_owned(), links.join(",").into());
                }
                if let Some(status) = span.status.filter(|status| !status.message.is_empty()) {
                    tags.insert("error".to_owned(), status.message.into());
                }
                spans.push(json!({
                    "traceId": hex::encode(span.trace_id),
                    "id": hex::encode(span.span_id),
                    "parentId": (!span.parent_span_id.is_empty()).then(|| hex::encode(&span.parent_span_id)),
                    "name": span.name,
                    "timestamp": span.start_time_unix_nano / 1000,
                    "duration": (span.end_time_unix_nano.saturating_sub(span.start_time_unix_nano) / 1000).max(1),
                    "localEndpoint": {"serviceName": resource["service.name"]},
                    "tags": tags,
                }));
            }
        }
        tokio::task::block_in_place(|| self.0(&spans));
    }
}
