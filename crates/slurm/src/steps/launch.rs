//! Runs one step to its end: starts its tasks on their nodes, and passes on input, output and signals.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context as _, anyhow, bail};
use berth_client::terminal;
use berth_model::indexes::Indexes;
use berth_slurm_syntax::host_list;
use berth_slurm_syntax::names::signal_name;
use berth_slurm_syntax::patterns::{self, Values};
use futures_util::StreamExt;
use futures_util::stream::{LocalBoxStream, SelectAll};
use rustix::process::Signal;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep_until};

use super::connect::{NodeLink, RunningJob};
use super::interrupts::Interrupts;
use super::link::{Receiver, Sender};
use super::protocol::{FromNode, Launch, StepLayout, StepRequest, ToNode, Usage};
use super::task_output::TaskOutput;
use crate::output::Context;
use crate::status::Status;
use crate::submit::variables::{Variables, prefixed};

const INPUT_BYTES_AT_ONCE: usize = 128 << 10;
/// After this many interrupts, `srun` stops waiting for nodes that it cannot reach.
const INTERRUPTS_MAX: u32 = 3;

pub struct Step<'a> {
    pub request: StepRequest,
    pub command: &'a [String],
    pub folder: String,
    pub variables: Variables,
    /// The job's, for the names of files.
    pub pattern_values: Values<'a>,
    pub output: Option<&'a str>,
    pub error: Option<&'a str>,
    pub appends: bool,
    pub input: Option<Box<dyn AsyncRead + Unpin>>,
    pub has_terminal: bool,
    pub is_labelled: bool,
    pub is_unbuffered: bool,
    pub kills_on_bad_exit: bool,
    /// How long the other tasks may go on once one has ended.
    pub wait: Option<Duration>,
    pub time_limit: Option<Duration>,
}

struct Node {
    /// Dropped once the node is done, which ends its session.
    sender: Option<Sender<ToNode>>,
    session: JoinHandle<anyhow::Result<()>>,
    owes_input: bool,
}

/// A node's position in the step, and its next message, or `None` once its session has ended.
type Message = (usize, Option<(FromNode, Vec<u8>)>);
type Messages = SelectAll<LocalBoxStream<'static, Message>>;

fn messages_of(index: usize, receiver: Receiver<FromNode>) -> LocalBoxStream<'static, Message> {
    let next = move |receiver: Option<Receiver<FromNode>>| async move {
        let mut receiver = receiver?;
        let message = receiver.next().await;
        let receiver = message.is_some().then_some(receiver);
        Some(((index, message), receiver))
    };
    futures_util::stream::unfold(Some(receiver), next).boxed_local()
}

async fn tell_all(nodes: &[Node], message: &ToNode, data: &[u8]) {
    for sender in nodes.iter().filter_map(|node| node.sender.as_ref()) {
        sender.send_with(message, data).await;
    }
}

fn step_variables(layout: &StepLayout, request: &StepRequest) -> Variables {
    let tasks = Vec::from_iter(layout.nodes.iter().map(|node| node.tasks));
    let names = Vec::from_iter(layout.nodes.iter().map(|node| &node.name));
    let all = Some(tasks.iter().sum::<u32>().to_string());
    let mut variables = prefixed([
        ("STEP_ID", Some(layout.number.to_string())),
        ("STEPID", Some(layout.number.to_string())),
        ("STEP_NODELIST", Some(host_list::compress(&names))),
        ("STEP_NUM_NODES", Some(names.len().to_string())),
        ("STEP_NUM_TASKS", all.clone()),
        ("STEP_TASKS_PER_NODE", Some(host_list::counts(&tasks))),
        ("CPUS_PER_TASK", request.cpus_per_task.map(|cpus| cpus.to_string())),
        ("NTASKS_PER_NODE", request.tasks_per_node.map(|tasks| tasks.to_string())),
    ]);
    if !request.preserves_variables {
        variables.extend(prefixed([
            ("NTASKS", all.clone()),
            ("NPROCS", all),
            ("NNODES", Some(names.len().to_string())),
            ("TASKS_PER_NODE", Some(host_list::counts(&tasks))),
        ]));
    }
    variables
}

impl Step<'_> {
    /// Gives the status of the task that ended worst.
    pub async fn run(
        mut self,
        context: Context,
        job: &RunningJob,
        interrupts: &mut Interrupts,
    ) -> anyhow::Result<Status> {
        let mut leader = job.link(&job.first_pod);
        leader.sender.send(&ToNode::CreateStep(self.request.clone())).await;
        let layout = tokio::select! {
            answer = leader.receiver.next() => match answer {
                Some((FromNode::Step(layout), _)) => layout,
                Some((FromNode::Refused(why), _)) => bail!("Unable to create step for job {}: {why}", job.number),
                _ => return Err(leader.close().await.err().unwrap_or(anyhow!("job {} has ended", job.number))),
            },
            signal = interrupts.next() => return Ok(Status::of(None, Some(signal))),
        };
        let mut output = self.open_output(&layout)?;
        let mut nodes = Vec::new();
        let mut messages = Messages::new();
        for (index, launch) in self.launches(&layout).enumerate() {
            let NodeLink { sender, receiver, session } = job.link(&launch.node.pod);
            sender.send(&ToNode::Launch(Box::new(launch))).await;
            messages.push(messages_of(index, receiver));
            nodes.push(Node { sender: Some(sender), session, owes_input: false });
        }

        let raw_mode = if self.has_terminal { terminal::RawMode::enter()? } else { None };
        let followed = self.follow(&mut nodes, &mut messages, &mut output, interrupts).await;
        drop((raw_mode, messages));
        let (statuses, usage) = followed?;
        output.finish().await?;
        report_failures(context, &layout, &statuses);

        let status = statuses.into_values().max().unwrap_or_default();
        leader.sender.send(&ToNode::EndStep { status, usage }).await;
        // A job that is being stopped may be gone by now, and the step has ended all the same.
        let closing = async {
            let _ = tokio::join!(
                leader.close(),
                futures_util::future::join_all(nodes.into_iter().map(|node| node.session))
            );
        };
        tokio::select! {
            () = closing => {}
            _ = interrupts.next() => {}
        }
        Ok(status)
    }

    /// A task's own file is written by its node, unless its lines are to be labelled.
    fn is_written_by_node(&self, pattern: &str) -> bool {
        patterns::differs_by_task(pattern) && !self.is_labelled
    }

    fn open_output(&self, layout: &StepLayout) -> anyhow::Result<TaskOutput> {
        let count: u32 = layout.nodes.iter().map(|node| node.tasks).sum();
        let is_by_line =
            self.is_labelled || (count > 1 && !self.is_unbuffered && !self.has_terminal);
        let mut output = TaskOutput::new(is_by_line, self.appends)?;
        let width = (count - 1).to_string().len();
        for (node, node_index) in layout.nodes.iter().zip(0..) {
            for task in node.first_task..node.first_task + node.tasks {
                let values = Values {
                    step: Some(layout.number),
                    node: Some(&node.name),
                    node_index,
                    task,
                    ..self.pattern_values
                };
                let label =
                    if self.is_labelled { format!("{task:width$}: ") } else { String::new() };
                for (is_stderr, pattern) in
                    [(false, self.output), (true, self.error.or(self.output))]
                {
                    if !pattern.is_some_and(|pattern| self.is_written_by_node(pattern)) {
                        let path = pattern.map(|pattern| {
                            PathBuf::from(&self.folder).join(patterns::expand(pattern, values))
                        });
                        output.add(task, is_stderr, path, &label)?;
                    }
                }
            }
        }
        Ok(output)
    }

    fn launches(&self, layout: &StepLayout) -> impl Iterator<Item = Launch> {
        let step_variables = step_variables(layout, &self.request);
        let of_node = |pattern: Option<&str>| {
            pattern.filter(|pattern| self.is_written_by_node(pattern)).map(str::to_owned)
        };
        layout.nodes.iter().zip(0..).map(move |(node, node_index)| Launch {
            step: layout.number,
            node: node.clone(),
            node_index,
            command: self.command.to_vec(),
            folder: self.folder.clone(),
            variables: self.variables.clone(),
            step_variables: step_variables.clone(),
            output: of_node(self.output),
            error: of_node(self.error.or(self.output)),
            appends: self.appends,
            has_input: self.input.is_some() && !self.has_terminal,
            terminal: self.has_terminal.then(terminal::describe),
        })
    }

    /// Returns once every node is done, with each task's status.
    async fn follow(
        &mut self,
        nodes: &mut [Node],
        messages: &mut Messages,
        output: &mut TaskOutput,
        interrupts: &mut Interrupts,
    ) -> anyhow::Result<(BTreeMap<u32, Status>, Usage)> {
        let kill = ToNode::SignalTasks(Signal::KILL.as_raw());
        let mut resizes = signal(SignalKind::window_change())?;
        let mut first_user = signal(SignalKind::user_defined1())?;
        let mut second_user = signal(SignalKind::user_defined2())?;
        let mut buffer = vec![0; INPUT_BYTES_AT_ONCE];
        let mut statuses = BTreeMap::new();
        let mut usage = Usage::default();
        let mut deadline = self.time_limit.map(|limit| Instant::now() + limit);
        let mut ctrl_cs = 0;
        while nodes.iter().any(|node| node.sender.is_some()) {
            let may_read = self.input.is_some() && nodes.iter().all(|node| !node.owes_input);
            let reading = async { self.input.as_mut()?.read(&mut buffer).await.ok() };
            let (index, message) = tokio::select! {
                Some(next) = messages.next() => next,
                count = reading, if may_read => {
                    if let Some(count @ 1..) = count {
                        tell_all(nodes, &ToNode::Input, &buffer[..count]).await;
                        for node in nodes.iter_mut() {
                            node.owes_input = node.sender.is_some();
                        }
                    } else {
                        self.input = None;
                        tell_all(nodes, &ToNode::CloseInput, &[]).await;
                    }
                    continue;
                }
                order = async {
                    tokio::select! {
                        _ = resizes.recv() => Ok(ToNode::Resize(terminal::size())),
                        _ = first_user.recv() => Ok(ToNode::SignalTasks(Signal::USR1.as_raw())),
                        _ = second_user.recv() => Ok(ToNode::SignalTasks(Signal::USR2.as_raw())),
                        () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => {
                            deadline = None;
                            Ok(kill.clone())
                        }
                        signal = interrupts.next() => {
                            ctrl_cs += u32::from(signal == Signal::INT.as_raw());
                            match ctrl_cs {
                                _ if signal == Signal::TERM.as_raw() => Ok(ToNode::Terminate),
                                ..=1 => Ok(ToNode::SignalTasks(signal)),
                                2..INTERRUPTS_MAX => Ok(kill.clone()),
                                _ => Err(anyhow!("interrupted")),
                            }
                        }
                    }
                } => {
                    tell_all(nodes, &order?, &[]).await;
                    continue;
                }
            };
            match message {
                Some((FromNode::Output { task, is_stderr }, data)) => {
                    output.write(task, is_stderr, data).await?
                }
                Some((FromNode::InputTaken, _)) => nodes[index].owes_input = false,
                Some((FromNode::Exit { task, status }, _)) => {
                    if statuses.is_empty() {
                        deadline = deadline
                            .into_iter()
                            .chain(self.wait.map(|wait| Instant::now() + wait))
                            .min();
                    }
                    statuses.insert(task, status);
                    if self.kills_on_bad_exit && status != Status::default() {
                        tell_all(nodes, &kill, &[]).await;
                    }
                }
                Some((FromNode::Done(used), _)) => {
                    usage.add(used);
                    nodes[index].sender = None;
                    nodes[index].owes_input = false;
                }
                Some((FromNode::Refused(why), _)) => bail!(why),
                Some((FromNode::Step(_), _)) => {}
                None if nodes[index].sender.is_none() => {}
                None => {
                    return Err((&mut nodes[index].session)
                        .await?
                        .err()
                        .context("the job has ended")?);
                }
            }
        }
        Ok((statuses, usage))
    }
}

fn report_failures(context: Context, layout: &StepLayout, statuses: &BTreeMap<u32, Status>) {
    for node in &layout.nodes {
        let mut by_status: BTreeMap<Status, Indexes> = BTreeMap::new();
        for (task, status) in statuses.range(node.first_task..node.first_task + node.tasks) {
            by_status.entry(*status).or_default().insert(*task);
        }
        by_status.remove(&Status::default());
        for (status, tasks) in by_status {
            let noun = if tasks.count() == 1 { "task" } else { "tasks" };
            let how = match status {
                Status::OUT_OF_MEMORY => "Out Of Memory (oom-kill)".to_owned(),
                Status { signal: 0, code } => format!("Exited with exit code {code}"),
                Status { signal, .. } => format!("Killed by {}", signal_name(signal.into())),
            };
            context.error(format_args!("{}: {noun} {tasks}: {how}", node.name));
        }
    }
}
