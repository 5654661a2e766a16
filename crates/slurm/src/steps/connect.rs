//! A command's link to one node of a running job: by the node's socket from the same pod, and
//! otherwise by a stream through a gateway, which is opened again whenever it breaks.

use std::cell::RefCell;
use std::rc::Rc;

use anyhow::{Context as _, anyhow};
use berth_api::streams::{Channel, Control};
use berth_client::Client;
use berth_client::pod_stream::{Output, PodStream};
use berth_model::job_record::RecordedPod;
use berth_model::workload::WorkloadState;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::net::UnixStream;
use tokio::task::{JoinHandle, spawn_blocking, spawn_local};

use super::link::{self, Receiver, Sender, Session};
use super::protocol::{self, FromNode, Hello, Route, Target, ToNode};
use crate::hidden_commands::{RELAY_COMMAND, THIS_PROGRAM};
use crate::job::Job;
use crate::output::{Context, variable};
use crate::selection;

const BUFFER_BYTES: usize = 256 << 10;
/// How often a node that has never answered is tried, while its job runs and the gateway answers.
const FIRST_TRIES_MAX: usize = 20;

/// One run of a job.
#[derive(Clone)]
pub struct RunningJob {
    pub number: i64,
    pub first_pod: String,
    namespace: String,
    restarts: u32,
    route: Route,
    context: Context,
    client: Rc<RefCell<Option<Client>>>,
}

pub struct NodeLink {
    pub sender: Sender<ToNode>,
    pub receiver: Receiver<FromNode>,
    /// Ends with the session, and says why if that broke.
    pub session: JoinHandle<anyhow::Result<()>>,
}

impl NodeLink {
    /// Returns once the node has all that was sent.
    pub async fn close(self) -> anyhow::Result<()> {
        drop((self.sender, self.receiver));
        self.session.await?
    }
}

impl RunningJob {
    /// The job that this process is in. It is known without the gateway, so that a step on one node
    /// needs none.
    pub fn around(context: Context) -> Option<Self> {
        let (number, first_pod) = variable("POD_SLURM_JOB")?
            .split_once(' ')
            .map(|(number, pod)| (number.parse(), pod.to_owned()))?;
        Some(Self {
            number: number.ok()?,
            first_pod,
            namespace: variable("POD_NAMESPACE")?,
            restarts: variable("SLURM_RESTART_COUNT")
                .and_then(|count| count.parse().ok())
                .unwrap_or(0),
            route: Route::FromJob,
            context,
            client: Rc::default(),
        })
    }

    pub fn of(context: Context, client: &Client, job: &Job) -> Self {
        let is_inside = variable("POD_RUN_ID").is_some()
            && variable("POD_NAMESPACE").as_ref() == Some(&job.record.namespace)
            && (0..job.record.pods.len())
                .any(|rank| variable("POD_NAME").as_deref() == Some(job.record.pod_name(rank)));
        Self {
            number: job.record.number,
            first_pod: job.record.pod_name(0).to_owned(),
            namespace: job.record.namespace.clone(),
            restarts: job.record.restarts,
            route: if is_inside { Route::FromJob } else { Route::FromOutside },
            context,
            client: Rc::new(Some(client.clone()).into()),
        }
    }

    pub fn is_around(&self) -> bool {
        self.route == Route::FromJob
    }

    fn client(&self) -> anyhow::Result<Client> {
        let mut client = self.client.borrow_mut();
        let known = client.take().map_or_else(|| self.context.client(), Ok)?;
        Ok(client.insert(known.waiting_for_ever()).clone())
    }

    /// Waits out any outage. `None` while `pod` goes on in this run, and otherwise why it does not.
    pub async fn why_ended(&self, pod: &str) -> anyhow::Result<Option<String>> {
        let client = self.client()?;
        let number = self.number;
        let job = spawn_blocking(move || selection::find_one(&client, number)).await??;
        let job = job.with_context(|| format!("job {number} has been deleted"))?;
        // Inside the job, this process would be gone by now if the run were.
        let is_same_run = self.is_around() || job.record.restarts == self.restarts;
        if is_same_run && job.record.state == WorkloadState::Running {
            let rank = (0..job.record.pods.len()).find(|rank| job.record.pod_name(*rank) == pod);
            let why = job.message().unwrap_or("it has ended");
            return Ok(match rank.map(|rank| &job.record.pods[rank]) {
                Some(RecordedPod { has_ended: false, node: Some(_), .. }) => None,
                Some(RecordedPod { node: Some(node), .. }) => {
                    Some(format!("the job has lost its node {node}: {why}"))
                }
                _ => Some(format!("the job has lost its pod {pod}: {why}")),
            });
        }
        Ok(Some(format!(
            "job {number} is {}: {}",
            job.state().name(),
            job.message().unwrap_or("it has ended")
        )))
    }

    pub fn link(&self, pod: &str) -> NodeLink {
        let (session, sender, receiver) = link::new();
        let job = self.clone();
        let pod = pod.to_owned();
        let session = spawn_local(async move {
            if job.is_around() && variable("POD_NAME").as_ref() == Some(&pod) {
                run_locally(session).await
            } else {
                job.run_through_gateway(session, &pod).await
            }
        });
        NodeLink { sender, receiver, session }
    }

    async fn run_through_gateway(&self, mut session: Session, pod: &str) -> anyhow::Result<()> {
        let client = self.client()?;
        let id = uuid::Uuid::now_v7();
        let relay = Control::Exec {
            container: None,
            command: vec![THIS_PROGRAM.into(), RELAY_COMMAND.into()],
            terminal: None,
        };
        for (tries, pause) in selection::pauses().enumerate() {
            let attempt = async {
                let stream = client.open_stream(&self.namespace, pod, &relay).await?;
                let (mut near, far) = tokio::io::duplex(BUFFER_BYTES);
                link::write_hello(
                    &mut near,
                    &Hello { session: id, is_resuming: session.has_met, route: self.route },
                )
                .await?;
                let (result, ()) = tokio::join!(session.run(near), carry(stream, far));
                result.with_context(|| format!("the connection to pod {pod} broke"))
            };
            let Err(error) = attempt.await else { break };
            if let Some(why) = self.why_ended(pod).await? {
                return Err(anyhow!(why));
            }
            if !session.has_met && tries >= FIRST_TRIES_MAX {
                return Err(error);
            }
            tokio::time::sleep(pause).await;
        }
        Ok(())
    }

    /// Returns once each of `pods` has passed the signal on.
    pub async fn signal(&self, pods: &[&str], signal: i32, target: Target) -> anyhow::Result<()> {
        let signal_node = async |pod: &&str| {
            let mut link = self.link(pod);
            link.sender.send(&ToNode::SignalJob { signal, target }).await;
            let is_answered = link.receiver.next().await.is_some();
            // The signal may have ended the job.
            link.close().await.or_else(|error| if is_answered { Ok(()) } else { Err(error) })
        };
        futures_util::future::try_join_all(pods.iter().map(signal_node)).await.map(drop)
    }
}

async fn run_locally(mut session: Session) -> anyhow::Result<()> {
    let path = protocol::socket_path().context("POD_SCRATCH_DIR is not set")?;
    let mut socket = UnixStream::connect(&path)
        .await
        .with_context(|| format!("connecting to {}", path.display()))?;
    link::write_hello(
        &mut socket,
        &Hello { session: uuid::Uuid::now_v7(), is_resuming: false, route: Route::Local },
    )
    .await?;
    session.run(socket).await.context("the job has ended")
}

/// Returns once either side has ended.
async fn carry(PodStream { mut sender, mut receiver }: PodStream, end: DuplexStream) {
    let (mut reader, mut writer) = tokio::io::split(end);
    let up = async {
        let mut buffer = vec![0; BUFFER_BYTES];
        while let Ok(count @ 1..) = reader.read(&mut buffer).await {
            // What the node has sent is still read after the stream takes no more.
            let _ = sender.data(Channel::Stdin, &buffer[..count]).await;
        }
    };
    let down = async {
        while let Ok(Output::Data(channel, bytes)) = receiver.output().await {
            if channel == Channel::Stdout && writer.write_all(&bytes).await.is_err() {
                return;
            }
        }
    };
    tokio::select! {
        () = up => {}
        () = down => {}
    }
}
