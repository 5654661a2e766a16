//! A container's probes and hooks, with Kubernetes' defaults filled in.

use std::time::Duration;

use k8s_openapi::api::core::v1 as kube;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde::{Deserialize, Serialize};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Action {
    Exec(Vec<String>),
    HttpGet { port: u16, path: String, headers: Vec<(String, String)> },
    Connect(u16),
    Sleep(Duration),
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Probe {
    pub action: Action,
    pub initial_delay: Duration,
    pub period: Duration,
    pub timeout: Duration,
    pub success_threshold: u32,
    pub failure_threshold: u32,
    /// In place of the pod's, when this probe has the container stopped.
    pub grace: Option<Duration>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Checks {
    pub startup: Option<Probe>,
    pub liveness: Option<Probe>,
    pub readiness: Option<Probe>,
    pub post_start: Option<Action>,
    pub pre_stop: Option<Action>,
    /// The probes and hooks that are left out, each with the reason.
    pub unenforced: Vec<(String, String)>,
}

/// The ways to act that a probe or a hook may name.
struct Handler<'a> {
    exec: Option<&'a kube::ExecAction>,
    http: Option<&'a kube::HTTPGetAction>,
    tcp: Option<&'a kube::TCPSocketAction>,
    sleep: Option<&'a kube::SleepAction>,
}

struct CheckResolver<'a> {
    container: &'a kube::Container,
    can_reach_ports: bool,
    unenforced: Vec<(String, String)>,
}

fn seconds(given: Option<i64>) -> Option<Duration> {
    given.and_then(|seconds| u64::try_from(seconds).ok()).map(Duration::from_secs)
}

impl CheckResolver<'_> {
    /// The supervisor may be root, so it calls no host but the pod.
    fn port(&self, host: &Option<String>, port: &IntOrString) -> Result<u16, &'static str> {
        if host.as_deref().is_some_and(|host| !["", "localhost", "127.0.0.1"].contains(&host)) {
            return Err("it names another host");
        }
        if !self.can_reach_ports {
            return Err("only a root agent can reach a container's ports");
        }
        let number = match port {
            IntOrString::Int(number) => Some(*number),
            IntOrString::String(name) => {
                let mut ports = self.container.ports.iter().flatten();
                ports.find(|port| port.name.as_ref() == Some(name)).map(|port| port.container_port)
            }
        };
        number.and_then(|number| number.try_into().ok()).ok_or("the container has no such port")
    }

    fn action_of(&self, handler: Handler) -> Result<Action, &'static str> {
        match handler {
            Handler { exec: Some(exec), .. } => exec
                .command
                .clone()
                .filter(|words| !words.is_empty())
                .map(Action::Exec)
                .ok_or("it has no command"),
            Handler { http: Some(http), .. } if http.scheme.as_deref() != Some("HTTPS") => {
                Ok(Action::HttpGet {
                    port: self.port(&http.host, &http.port)?,
                    path: format!(
                        "/{}",
                        http.path.as_deref().unwrap_or_default().trim_start_matches('/')
                    ),
                    headers: http
                        .http_headers
                        .iter()
                        .flatten()
                        .map(|header| (header.name.clone(), header.value.clone()))
                        .collect(),
                })
            }
            Handler { tcp: Some(tcp), .. } => self.port(&tcp.host, &tcp.port).map(Action::Connect),
            Handler { sleep: Some(sleep), .. } => {
                Ok(Action::Sleep(seconds(Some(sleep.seconds)).unwrap_or_default()))
            }
            _ => Err("off Kubernetes, only exec, tcpSocket, sleep and plain httpGet are supported"),
        }
    }

    fn action(&mut self, field: &str, handler: Handler) -> Option<Action> {
        let action = self.action_of(handler);
        action.map_err(|why| self.unenforced.push((format!("its {field}"), why.to_owned()))).ok()
    }

    fn probe(&mut self, field: &str, probe: Option<&kube::Probe>) -> Option<Probe> {
        let probe = probe?;
        let handler = Handler {
            exec: probe.exec.as_ref(),
            http: probe.http_get.as_ref(),
            tcp: probe.tcp_socket.as_ref(),
            sleep: None,
        };
        let positive = |given: Option<i32>, default: u32| {
            given.filter(|n| *n > 0).map_or(default, |n| n as u32)
        };
        let span =
            |given: Option<i32>, default: u32| Duration::from_secs(positive(given, default).into());
        Some(Probe {
            action: self.action(field, handler)?,
            initial_delay: span(probe.initial_delay_seconds, 0),
            period: span(probe.period_seconds, 10),
            timeout: span(probe.timeout_seconds, 1),
            success_threshold: positive(probe.success_threshold, 1),
            failure_threshold: positive(probe.failure_threshold, 3),
            grace: seconds(probe.termination_grace_period_seconds),
        })
    }

    fn hook(&mut self, field: &str, hook: Option<&kube::LifecycleHandler>) -> Option<Action> {
        let hook = hook?;
        self.action(
            field,
            Handler {
                exec: hook.exec.as_ref(),
                http: hook.http_get.as_ref(),
                sleep: hook.sleep.as_ref(),
                tcp: None,
            },
        )
    }
}

impl Checks {
    pub fn of(container: &kube::Container, can_reach_ports: bool) -> Self {
        let mut resolver = CheckResolver { container, can_reach_ports, unenforced: Vec::new() };
        let hooks = container.lifecycle.as_ref();
        Self {
            startup: resolver.probe("startupProbe", container.startup_probe.as_ref()),
            liveness: resolver.probe("livenessProbe", container.liveness_probe.as_ref()),
            readiness: resolver.probe("readinessProbe", container.readiness_probe.as_ref()),
            post_start: resolver
                .hook("postStart hook", hooks.and_then(|hooks| hooks.post_start.as_ref())),
            pre_stop: resolver
                .hook("preStop hook", hooks.and_then(|hooks| hooks.pre_stop.as_ref())),
            unenforced: resolver.unenforced,
        }
    }

    /// Whether the container counts as started only some time after it runs.
    pub fn delay_start(&self) -> bool {
        self.startup.is_some() || self.post_start.is_some()
    }
}
