//! Serves the commands that connect to this node.

use std::future::pending;
use std::rc::Rc;

use berth_model::HashMap;
use rustix::process::Signal;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;
use tokio::task::spawn_local;
use tokio::time::timeout;
use uuid::Uuid;

use super::tasks::Tasks;
use super::{Node, UNATTENDED_MAX};
use crate::status::Status;
use crate::steps::connect::RunningJob;
use crate::steps::link::{self, Receiver, Sender, Session};
use crate::steps::protocol::{
    FromNode, Hello, Route, StepLayout, StepRequest, Target, ToNode, Usage,
};

/// The sessions that go on, each with where its next connection goes.
#[derive(Default)]
pub struct Open(HashMap<Uuid, (Route, mpsc::UnboundedSender<UnixStream>)>);

impl Open {
    pub fn has_none_from_elsewhere(&self) -> bool {
        self.0.values().all(|(route, _)| *route == Route::Local)
    }
}

/// Returns once the session has ended, or its command is taken to be gone.
async fn keep_connected(
    mut session: Session,
    route: Route,
    mut connections: mpsc::UnboundedReceiver<UnixStream>,
) {
    let mut next = connections.recv().await;
    while let Some(connection) = next {
        next = tokio::select! {
            // The command may know of a break before this end does.
            newer = connections.recv() => newer,
            result = session.run(connection) => match (result, route) {
                (Ok(()), _) | (_, Route::Local) => None,
                (_, Route::FromJob) => connections.recv().await,
                (_, Route::FromOutside) => timeout(UNATTENDED_MAX, connections.recv()).await.ok().flatten(),
            },
        };
    }
}

impl Node {
    pub(super) async fn accept(self: Rc<Self>, listener: UnixListener) {
        loop {
            match listener.accept().await {
                Ok((connection, _)) => drop(spawn_local(self.clone().greet(connection))),
                // As when too many files are open, which passes as steps end.
                Err(_) => tokio::time::sleep(std::time::Duration::from_millis(100)).await,
            }
        }
    }

    async fn greet(self: Rc<Self>, mut connection: UnixStream) {
        let Ok(Hello { session: id, is_resuming, route }) = link::read_hello(&mut connection).await
        else {
            return;
        };
        if let Some((_, connections)) = self.sessions.borrow().0.get(&id) {
            let _ = connections.send(connection);
            return;
        }
        if is_resuming {
            return link::refuse(connection).await;
        }
        let (connections, arriving) = mpsc::unbounded_channel();
        let _ = connections.send(connection);
        self.sessions.send_modify(|open| drop(open.0.insert(id, (route, connections))));
        let (session, sender, receiver) = link::new();
        tokio::join!(keep_connected(session, route, arriving), self.serve(sender, receiver));
        self.sessions.send_modify(|open| drop(open.0.remove(&id)));
    }

    async fn create_step(&self, request: &StepRequest) -> Result<StepLayout, String> {
        let mut endings = self.planner.subscribe();
        loop {
            let mut result = Ok(None);
            self.planner.send_if_modified(|planner| {
                result = planner.start(request);
                false
            });
            if let Some(layout) = result? {
                self.log.start(&request.name, &layout);
                return Ok(layout);
            }
            let _ = endings.changed().await;
        }
    }

    fn end_step(&self, step: &StepLayout, status: Status, usage: Usage) {
        self.planner.send_modify(|planner| planner.end(step));
        self.log.end(step.number, status, usage);
    }

    /// A step's `srun` has been killed. The other nodes cannot tell that from a gateway's death.
    fn kill_abandoned(self: &Rc<Self>, step: StepLayout) {
        self.end_step(&step, Status::KILLED, Usage::default());
        let job = RunningJob::of(self.context, &self.client, &self.job);
        let rank = self.rank;
        spawn_local(async move {
            let others = step.nodes.iter().filter(|node| node.rank != rank);
            let pods = Vec::from_iter(others.map(|node| node.pod.as_str()));
            let _ = job.signal(&pods, Signal::KILL.as_raw(), Target::Step(step.number)).await;
        });
    }

    /// Never waits for room to send while tasks print, or a slow reader would keep signals from them.
    async fn serve(self: &Rc<Self>, sender: Sender<FromNode>, mut receiver: Receiver<ToNode>) {
        let mut request = None;
        let mut step = None;
        let mut tasks: Option<Tasks> = None;
        let mut is_attending = false;
        loop {
            let creating = async {
                match &request {
                    Some(request) => self.create_step(request).await,
                    None => pending().await,
                }
            };
            let (message, data) = tokio::select! {
                next = receiver.next() => match next {
                    Some(next) => next,
                    None => break,
                },
                created = creating => {
                    (request, step) = (None, created.clone().ok());
                    sender.send(&created.map_or_else(FromNode::Refused, FromNode::Step)).await;
                    continue;
                }
            };
            match (message, &mut tasks) {
                (ToNode::Attend, _) => {
                    is_attending = true;
                    self.is_attended.set(true);
                }
                (ToNode::Release(status), _) => self.end(status),
                (ToNode::CreateStep(wanted), _) => request = Some(wanted),
                (ToNode::EndStep { status, usage }, _) => {
                    if let Some(step) = step.take() {
                        self.end_step(&step, status, usage);
                    }
                }
                (ToNode::SignalJob { signal, target }, _) => {
                    if let Some(signal) = Signal::from_named_raw(signal) {
                        self.signal(signal, target);
                    }
                    sender.send(&FromNode::Done(Usage::default())).await;
                }
                (ToNode::Launch(launch), _) => match self.launch(&launch, &sender) {
                    Ok(launched) => tasks = Some(launched),
                    Err(error) => {
                        sender
                            .send(&FromNode::Refused(format!("{}: {error:#}", launch.node.name)))
                            .await
                    }
                },
                (message, Some(tasks)) => tasks.take(message, data),
                (_, None) => {}
            }
        }
        drop(tasks);
        if let Some(step) = step {
            self.kill_abandoned(step);
        }
        if is_attending {
            self.end(Status::exited(1));
        }
    }
}
