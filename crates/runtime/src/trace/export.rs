//! Sends spans by OTLP, as the standard `OTEL_*` variables say. A dedicated thread sends
//! from a bounded queue, so a collector that is down costs spans and nothing else.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, bail};
use opentelemetry::KeyValue;
use opentelemetry_http::{Bytes, HttpClient, HttpError, Request, Response};
use opentelemetry_otlp::{SpanExporter, WithHttpConfig, WithTonicConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::{BatchConfigBuilder, BatchSpanProcessor, SdkTracerProvider};
use tonic::transport::{Certificate, ClientTlsConfig};

/// Shorter than the standard 5 s: a trace can be opened at once, and a killed process loses less.
const EXPORT_INTERVAL: Duration = Duration::from_secs(1);
const FLUSH_TIMEOUT: Duration = Duration::from_millis(500);

static IS_EXPORTING: AtomicBool = AtomicBool::new(false);

pub fn is_exporting() -> bool {
    IS_EXPORTING.load(Ordering::Relaxed)
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The variable for traces alone wins over the one for every signal.
fn otlp_variable(option: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{option}"))
        .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{option}")))
}

pub struct Tracing(SdkTracerProvider);

impl Tracing {
    /// Needs a Tokio runtime. With no collector, requests still get trace ids, for the logs.
    pub fn start(service: &str, instance: &str) -> anyhow::Result<Self> {
        let resource = Resource::builder()
            .with_service_name(variable("OTEL_SERVICE_NAME").unwrap_or_else(|| service.to_owned()))
            .with_attribute(KeyValue::new("service.instance.id", instance.to_owned()))
            .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")));
        let mut provider = SdkTracerProvider::builder().with_resource(resource.build());
        if is_export_enabled()? {
            let mut batches = BatchConfigBuilder::default();
            if variable("OTEL_BSP_SCHEDULE_DELAY").is_none() {
                batches = batches.with_scheduled_delay(EXPORT_INTERVAL);
            }
            let exporter = exporter().context("setting up traces from the OTEL_* variables")?;
            provider = provider.with_span_processor(
                BatchSpanProcessor::builder(exporter).with_batch_config(batches.build()).build(),
            );
            IS_EXPORTING.store(true, Ordering::Relaxed);
        }
        let provider = provider.build();
        opentelemetry::global::set_tracer_provider(provider.clone());
        Ok(Self(provider))
    }

    /// Flushes the queued spans, unless the collector is slow.
    pub fn stop(self) {
        let _ = self.0.shutdown_with_timeout(FLUSH_TIMEOUT);
    }
}

fn is_export_enabled() -> anyhow::Result<bool> {
    let is_disabled =
        variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true"));
    match variable("OTEL_TRACES_EXPORTER").as_deref() {
        _ if is_disabled => Ok(false),
        None => Ok(otlp_variable("ENDPOINT").is_some()),
        Some("otlp") => Ok(true),
        Some("none") => Ok(false),
        Some(other) => {
            bail!("OTEL_TRACES_EXPORTER: {other:?} is not supported; choose otlp or none")
        }
    }
}

fn exporter() -> anyhow::Result<SpanExporter> {
    let ca_file = otlp_variable("CERTIFICATE");
    match otlp_variable("PROTOCOL").as_deref() {
        None | Some("http/protobuf") => {
            let millis = otlp_variable("TIMEOUT")
                .map_or(Ok(10_000), |text| text.parse())
                .context("OTEL_EXPORTER_OTLP_TIMEOUT")?;
            let config = ureq::Agent::config_builder()
                .http_status_as_error(false)
                .proxy(None)
                .timeout_global(Some(Duration::from_millis(millis)))
                .tls_config(crate::tls::client(&berth_settings::Trust::from_ca_file(
                    ca_file.as_deref().map(Path::new),
                ))?);
            Ok(SpanExporter::builder()
                .with_http()
                .with_http_client(BlockingClient(config.build().into()))
                .build()?)
        }
        Some("grpc") => {
            let mut builder = SpanExporter::builder().with_tonic();
            if otlp_variable("ENDPOINT").is_some_and(|endpoint| endpoint.starts_with("https:")) {
                let tls = ClientTlsConfig::new();
                builder = builder.with_tls_config(match ca_file {
                    Some(path) => tls
                        .ca_certificate(Certificate::from_pem(std::fs::read(&path).context(path)?)),
                    None => tls.with_native_roots(),
                });
            }
            Ok(builder.build()?)
        }
        Some(other) => bail!(
            "OTEL_EXPORTER_OTLP_PROTOCOL: {other:?} is not supported; choose http/protobuf or grpc"
        ),
    }
}

/// The command line's HTTP client, so that the binary needs no second one. Blocking is safe: the
/// exporter's thread does nothing else.
#[derive(Debug)]
struct BlockingClient(ureq::Agent);

#[async_trait::async_trait]
impl HttpClient for BlockingClient {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let (head, body) = request.into_parts();
        let (head, mut body) = self.0.run(Request::from_parts(head, &body[..]))?.into_parts();
        Ok(Response::from_parts(head, body.read_to_vec()?.into()))
    }
}
