//! A container's own input and output. Output goes to the pod's log, but that of a terminal goes to
//! its client while one is attached.

use std::future::pending;
use std::time::Duration;

use berth_api::streams::{Channel, Control, Terminal, WindowSize};
use berth_client::pod_stream::PodStream;
use futures_util::{StreamExt, stream};
use rustix::process::Signal;
use tokio::sync::{Mutex, mpsc};
use tokio::time::{sleep, timeout};

use super::Supervisor;
use super::exec::signal_group;
use super::stdio::{Input, Output, Stdio};
use crate::run_spec::ContainerSpec;
use crate::store::Stop;

/// How long a container that needs a client keeps its cards with none: before it starts, and later.
const FIRST_CLIENT_TIMEOUT: Duration = Duration::from_secs(60);
const DETACHED_MAX: Duration = Duration::from_secs(600);
/// Beyond the grace period, so that a client that reads nothing cannot keep a pod from stopping.
const STALL_MAX: Duration = Duration::from_secs(2);

pub struct AttachedClient {
    pub stream: PodStream,
    pub terminal: Option<Terminal>,
}

/// `None` unless the container has a terminal. It is like its client's, if it has one yet.
pub fn terminal_for(
    container: &ContainerSpec,
    client: &Option<AttachedClient>,
) -> Option<Terminal> {
    let of_client = client.as_ref().and_then(|client| client.terminal.clone());
    let default =
        || Terminal { name: "xterm".to_owned(), size: WindowSize { rows: 24, columns: 80 } };
    container.console.has_tty.then(|| of_client.unwrap_or_else(default))
}

/// The clients that wait to attach to one container.
pub struct Clients {
    sender: mpsc::UnboundedSender<AttachedClient>,
    receiver: Mutex<mpsc::UnboundedReceiver<AttachedClient>>,
}

impl Default for Clients {
    fn default() -> Self {
        let (sender, receiver) = mpsc::unbounded_channel();
        Self { sender, receiver: receiver.into() }
    }
}

impl Supervisor {
    pub(super) fn attach(&self, index: usize, client: AttachedClient) {
        let _ = self.clients[index].sender.send(client);
    }

    async fn next_client(&self, index: usize) -> AttachedClient {
        self.clients[index]
            .receiver
            .lock()
            .await
            .recv()
            .await
            .expect("the supervisor keeps a sender")
    }

    pub(super) fn dismiss(&self, client: AttachedClient, last: Control) {
        let _ = self.finished_streams.send((client.stream, last));
    }

    fn stop_for_want_of_client(&self, waited: Duration) {
        let message = format!(
            "no client was attached to it for {}",
            berth_model::time::format_span(waited.as_secs_f64())
        );
        self.stop(Stop::Failed("Detached".into(), message));
    }

    /// `None` if the container needs no client, or the pod is to stop before one has come.
    pub(super) async fn first_client(&self, index: usize) -> Option<AttachedClient> {
        if !self.spec.containers[index].console.needs_client {
            return None;
        }
        tokio::select! {
            client = timeout(FIRST_CLIENT_TIMEOUT, self.next_client(index)) => {
                client.inspect_err(|_| self.stop_for_want_of_client(FIRST_CLIENT_TIMEOUT)).ok()
            }
            () = self.wait_until(|state| state.controls.stop.is_some()) => None,
        }
    }

    async fn log(&self, index: usize, output: &mut Output) {
        while let Some(chunk) = output.next().await {
            self.print(index, chunk.channel == Channel::Stderr, chunk.data()).await;
        }
    }

    /// Returns once the output has ended, with `client` as the one that is then attached.
    pub(super) async fn run_console(
        &self,
        index: usize,
        mut stdio: Stdio,
        client: &mut Option<AttachedClient>,
    ) {
        if stdio.terminal.is_some() {
            return self.serve_clients(index, stdio, client).await;
        }
        let mut output = std::mem::replace(&mut stdio.output, stream::pending().boxed_local());
        tokio::select! {
            () = self.log(index, &mut output) => {}
            () = self.serve_clients(index, stdio, client) => {}
        }
    }

    /// A new client takes the place of the one before, which may be gone without a word.
    async fn serve_clients(
        &self,
        index: usize,
        mut stdio: Stdio,
        client: &mut Option<AttachedClient>,
    ) {
        let needs_client = self.spec.containers[index].console.needs_client;
        loop {
            let is_awaiting_input = needs_client && !matches!(stdio.input, Input::Closed);
            let next = match client {
                Some(current) => tokio::select! {
                    has_ended = self.serve_client(index, &mut stdio, current) => if has_ended { return } else { None },
                    next = self.next_client(index) => Some(next),
                },
                None => tokio::select! {
                    () = self.log(index, &mut stdio.output) => return,
                    next = self.next_client(index) => Some(next),
                    never = async {
                        if is_awaiting_input {
                            sleep(DETACHED_MAX).await;
                            self.stop_for_want_of_client(DETACHED_MAX);
                        }
                        pending().await
                    } => never,
                },
            };
            let why =
                if next.is_some() { "another client has attached to it" } else { "it is stopping" };
            if let Some(before) = std::mem::replace(client, next) {
                self.dismiss(before, Control::Error { message: why.to_owned() });
            }
        }
    }

    /// True if the output has ended, and false if the client has gone.
    async fn serve_client(
        &self,
        index: usize,
        stdio: &mut Stdio,
        client: &mut AttachedClient,
    ) -> bool {
        if let Some((terminal, wanted)) = stdio.terminal.as_ref().zip(client.terminal.as_ref()) {
            terminal.resize(wanted.size).await;
        }
        let container = &self.spec.containers[index];
        let signal = |signal: Signal| {
            signal_group(
                &self.state.borrow().record.main_processes.get(&container.name).cloned(),
                signal,
            )
        };
        let serving = async {
            client.stream.sender.control(&Control::Started).await?;
            stdio.pump(&mut client.stream, container.console.needs_client, signal).await
        };
        let overdue = async {
            self.wait_until(|state| state.controls.stop.is_some()).await;
            sleep(Duration::from_secs(self.spec.grace_seconds) + STALL_MAX).await;
        };
        tokio::select! {
            served = serving => served.is_ok(),
            () = overdue => false,
        }
    }
}
