//! Where the services' spans go in a test: an OTLP collector, and a real Jaeger behind it.

use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};

use serde_json::Value;

use super::cluster::Spawned;
use super::{eventually, http, relay, tools};

pub struct Collector {
    pub endpoint: String,
    spans: Arc<Mutex<Vec<Value>>>,
    _runtime: tokio::runtime::Runtime,
}

impl Collector {
    pub fn start(jaeger: Option<&Jaeger>) -> Self {
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let spans = Arc::<Mutex<Vec<Value>>>::default();
        let kept = spans.clone();
        let zipkin = jaeger.map(|jaeger| jaeger.zipkin.clone());
        let routes = relay::routes(move |spans| {
            kept.lock().unwrap().extend_from_slice(spans);
            if let Some(zipkin) = &zipkin {
                relay::forward(zipkin, spans);
            }
        });
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        runtime.spawn(axum::serve(listener, routes).into_future());
        Self { endpoint, spans, _runtime: runtime }
    }

    pub fn setting(&self) -> (&str, &str) {
        ("OTEL_EXPORTER_OTLP_ENDPOINT", &self.endpoint)
    }

    /// The spans so far, as Zipkin's JSON.
    pub fn spans(&self) -> Vec<Value> {
        self.spans.lock().unwrap().clone()
    }

    pub fn named(&self, name: &str) -> Vec<Value> {
        self.spans().into_iter().filter(|span| span["name"] == name).collect()
    }
}

pub struct Jaeger {
    pub query: String,
    zipkin: String,
    _process: Spawned,
}

impl Jaeger {
    pub fn start() -> Option<Self> {
        let mut command = Command::new(tools::find("jaeger-all-in-one")?);
        // Each of Jaeger's servers would otherwise listen on every address.
        let mut listen = |flag: &str| {
            let address = format!("127.0.0.1:{}", tools::free_port());
            command.arg(format!("--{flag}host-port={address}"));
            format!("http://{address}")
        };
        let query = listen("query.http-server.");
        let zipkin = listen("collector.zipkin.");
        let servers = [
            "admin.http.",
            "collector.grpc-server.",
            "collector.http-server.",
            "http-server.",
            "query.grpc-server.",
        ];
        let agents = ["jaeger-binary", "jaeger-compact", "zipkin-compact"]
            .map(|agent| format!("processor.{agent}.server-"));
        for flag in servers.into_iter().chain(agents.iter().map(String::as_str)) {
            listen(flag);
        }
        let process = Spawned(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
        eventually("Jaeger is up", || http::get(&query).and(http::get(&zipkin)));
        Some(Self { query, zipkin, _process: process })
    }
}

/// Each span of a trace in Jaeger's query API, as the `SERVICE: NAME` of its ancestors and itself. Sorted.
pub fn paths_in_jaeger(query: &str, trace_id: &str) -> Option<Vec<String>> {
    let trace = http::get(&format!("{query}/api/traces/{trace_id}"))?.json()["data"][0].clone();
    let spans = trace["spans"].as_array()?;
    let label = |span: &Value| {
        let service = &trace["processes"][span["processID"].as_str().unwrap()]["serviceName"];
        format!("{}: {}", service.as_str().unwrap(), span["operationName"].as_str().unwrap())
    };
    let parent = |span: &&Value| {
        spans.iter().find(|other| other["spanID"] == span["references"][0]["spanID"])
    };
    let path = |span| {
        let mut labels: Vec<String> =
            std::iter::successors(Some(span), parent).map(label).collect();
        labels.reverse();
        labels.join(" > ")
    };
    let mut paths: Vec<String> = spans.iter().map(path).collect();
    paths.sort();
    paths.dedup();
    Some(paths)
}

/// What [`paths_in_jaeger`] gives for an apply of a node and a pod, once the pod is placed.
pub const WHOLE_TRACE: [&str; 7] = [
    "gateway: POST /v1/apply",
    "gateway: POST /v1/apply > device-registry: TakeInventory",
    "gateway: POST /v1/apply > pod-assignment: AssignPods",
    "gateway: POST /v1/apply > queue-binding: Publish",
    "gateway: POST /v1/apply > queue-binding: Publish > allocator: place pod",
    "gateway: POST /v1/apply > queue-binding: Publish > allocator: place pod > allocator: commit",
    "gateway: POST /v1/apply > queue-binding: Publish > queue-binding: wait in queue",
];

#[track_caller]
pub fn trace_id_in(stdout: &str) -> String {
    stdout
        .lines()
        .find_map(|line| line.strip_prefix("trace id: "))
        .expect("a trace id is shown")
        .to_owned()
}
