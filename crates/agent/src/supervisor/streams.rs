//! Joins the clients that wait for the pod, and does what each asks: exec, attach or connect.

use std::future::pending;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use berth_api::streams::{Channel, Control, Terminal};
use berth_client::pod_stream::{Chunk, Frame, PodStream};
use berth_model::cards::ContainerRole;
use berth_model::run::ContainerState;
use berth_model::text::sanitize;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use rustix::process::Signal;
use tokio::sync::mpsc;

use super::Supervisor;
use super::console::AttachedClient;
use super::exec::{Execution, signal_group};
use super::stdio::{Input, Stdio};
use crate::store::StreamInvitation;

/// How long a command has to end once its client has gone, or its pod is stopping.
const HANGUP_GRACE: Duration = Duration::from_secs(5);

/// A stream that has served, and its last word.
pub type FinishedStream = (PodStream, Control);

impl Supervisor {
    /// Returns once the pod has an outcome, and every stream has ended.
    pub(super) async fn serve_streams(
        &self,
        mut finished: mpsc::UnboundedReceiver<FinishedStream>,
    ) {
        let mut states = self.state.subscribe();
        let mut joined: Vec<StreamInvitation> = Vec::new();
        let mut open = FuturesUnordered::new();
        loop {
            let (invitations, has_ended) = {
                let state = states.borrow_and_update();
                (state.controls.streams.clone(), state.record.status.outcome.is_some())
            };
            for invitation in invitations.iter().filter(|invitation| !joined.contains(invitation)) {
                open.push(self.serve_stream(invitation.clone()).boxed_local());
            }
            joined = invitations;
            if has_ended && open.is_empty() && finished.is_empty() {
                return;
            }
            tokio::select! {
                _ = states.changed() => {}
                Some(()) = open.next() => {}
                Some((stream, last)) = finished.recv() => open.push(async move { stream.finish(&last).await }.boxed_local()),
            }
        }
    }

    /// If the stream cannot be joined, its client is told by its gateway.
    async fn serve_stream(&self, StreamInvitation { server, trust, secret }: StreamInvitation) {
        let Ok(mut stream) = PodStream::join(&server, &trust, &secret).await else { return };
        let Ok(Frame::Control(request)) = stream.receiver.next().await else { return };
        let exit_code = match request {
            Control::Exec { container, command, terminal } => {
                self.serve_exec(&mut stream, container, command, terminal).await
            }
            Control::Connect { port } => self.serve_port(&mut stream, port).await,
            Control::Attach { container, terminal } => match self.console_of(container) {
                Ok(index) => return self.attach(index, AttachedClient { stream, terminal }),
                Err(error) => Err(error),
            },
            _ => return,
        };
        let last = match exit_code {
            Ok(code) => Control::Exit { code },
            Err(error) => Control::Error { message: sanitize(&format!("{error:#}")) },
        };
        stream.finish(&last).await;
    }

    fn container_named(&self, name: Option<String>) -> anyhow::Result<usize> {
        let mut containers = self.spec.containers.iter();
        match name {
            Some(name) => containers
                .position(|container| container.name == name)
                .with_context(|| format!("it has no container {name:?}")),
            None => containers
                .position(|container| container.role == ContainerRole::Main)
                .context("it has no container"),
        }
    }

    fn console_of(&self, container: Option<String>) -> anyhow::Result<usize> {
        let index = self.container_named(container)?;
        let console = self.spec.containers[index].console;
        ensure!(
            console.has_stdin || console.has_tty,
            "it was started with neither -i nor -t; see `berth logs -f` and `berth exec`"
        );
        Ok(index)
    }

    async fn wait_until_running(&self, index: usize) -> anyhow::Result<()> {
        let state_of = |state: &super::State| state.record.status.containers[index].state.clone();
        self.wait_until(|state| !matches!(state_of(state), ContainerState::Waiting(_))).await;
        if state_of(&self.state.borrow()) == ContainerState::Ended {
            bail!("its container {} has ended", self.spec.containers[index].name);
        }
        Ok(())
    }

    async fn serve_exec(
        &self,
        stream: &mut PodStream,
        container: Option<String>,
        command: Vec<String>,
        terminal: Option<Terminal>,
    ) -> anyhow::Result<i32> {
        let index = self.container_named(container)?;
        self.wait_until_running(index).await?;
        let has_terminal = terminal.is_some();
        let Execution { mut stdio, exit_code, process } =
            self.exec(index, command, terminal).await?;
        let signal = |signal| signal_group(&process, signal);
        let hang_up = async || {
            signal(Signal::HUP);
            tokio::time::sleep(HANGUP_GRACE).await;
            signal(Signal::KILL);
        };
        let exit_code = exit_code.shared();
        let serving = async {
            stream.sender.control(&Control::Started).await?;
            stdio.pump(stream, true, signal).await
        };
        // A shell at a terminal ignores SIGTERM, and would make the pod use up its grace period.
        let ending_with_pod = async {
            self.wait_until(|state| has_terminal && state.controls.stop.is_some()).await;
            hang_up().await;
        };
        let served = tokio::select! {
            served = serving => served,
            never = async { tokio::join!(exit_code.clone(), ending_with_pod); pending().await } => never,
        };
        if let Err(broken) = served {
            // The input stays open meanwhile, or the command would take a part of it for the whole.
            let ended = async { tokio::join!(exit_code, stdio.output.by_ref().count()) };
            tokio::select! {
                () = hang_up() => {}
                _ = ended => {}
            }
            return Err(broken.into());
        }
        Ok(exit_code.await)
    }

    async fn serve_port(&self, stream: &mut PodStream, port: u16) -> anyhow::Result<i32> {
        let index = self.container_named(None)?;
        self.wait_until_running(index).await?;
        let (reader, writer) = self.connect(index, port).await?.into_split();
        let output = futures_util::stream::unfold(reader, async |reader| {
            let chunk = Chunk::receive(Channel::Stdout, reader.as_ref()).await.ok()?;
            (!chunk.data().is_empty()).then_some((chunk, reader))
        });
        let mut stdio = Stdio {
            input: Input::Socket(Box::pin(writer)),
            output: output.fuse().boxed_local(),
            terminal: None,
        };
        stream.sender.control(&Control::Started).await?;
        stdio.pump(stream, true, |_| ()).await?;
        Ok(0)
    }
}
