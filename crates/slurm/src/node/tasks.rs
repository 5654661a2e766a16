//! The tasks that one step has on this node.

use std::cell::RefCell;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::rc::Rc;
use std::time::Duration;

use anyhow::Context as _;
use berth_client::terminal::{nonblocking, open_terminal, set_size};
use berth_slurm_syntax::patterns::{self, Values};
use futures_util::future::join_all;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{mpsc, watch};
use tokio::task::spawn_local;

use super::children::Ending;
use super::{Node, memory, variables};
use crate::hidden_commands::{TASK_COMMAND, THIS_PROGRAM};
use crate::output::Context;
use crate::status::Status;
use crate::steps::link::Sender;
use crate::steps::protocol::{FromNode, Launch, ToNode, Usage};
use crate::steps::task_output::open_output;
use crate::submit::variables::{Variables, prefixed};

const READ_BYTES: usize = 64 << 10;
/// Once the tasks have ended, any later output is from a process that has left their groups.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(100);
const WITH_TERMINAL: &str = "terminal";
const CTRL_D: u8 = 4;

type Pipe = Rc<AsyncFd<OwnedFd>>;

/// With no variables yet.
pub fn task_command(words: &[String], has_terminal: bool) -> Command {
    let mut command = Command::new(THIS_PROGRAM);
    command
        .arg0("berth")
        .args([TASK_COMMAND, if has_terminal { WITH_TERMINAL } else { "" }])
        .args(words)
        .env_clear();
    command
}

/// The first moments of a task or a script, in which it takes its terminal and learns its pid. Returns
/// only if the command cannot be run: with the error's number, as in Slurm.
pub fn become_task(context: Context, words: &[String]) -> u8 {
    let [mode, program, arguments @ ..] = words else { return 1 };
    if mode == WITH_TERMINAL {
        let _ = rustix::process::setsid()
            .and_then(|_| rustix::process::ioctl_tiocsctty(rustix::stdio::stdin()));
    }
    let run = |program: &Path| {
        Command::new(program)
            .args(arguments)
            .env("SLURM_TASK_PID", std::process::id().to_string())
            .exec()
    };
    let mut error = run(Path::new(program));
    // Slurm looks in the working folder too.
    if error.kind() == io::ErrorKind::NotFound {
        error = run(&Path::new(".").join(program));
    }
    context.error(format_args!("cannot run {program}: {error}"));
    error.raw_os_error().unwrap_or(1) as u8
}

/// Dropping it kills them.
pub struct Tasks {
    node: Rc<Node>,
    step: u32,
    /// Emptied once they have ended, since their ids may then become others'.
    groups: Rc<RefCell<Vec<Pid>>>,
    input: Option<mpsc::UnboundedSender<Vec<u8>>>,
    terminal: Option<Pipe>,
}

/// What the node keeps of tasks' input and output, and their ends.
#[derive(Default)]
struct Ends {
    inputs: Vec<Pipe>,
    /// Each with its task, and whether it is the standard error.
    outputs: Vec<(u32, bool, Pipe)>,
    terminal: Option<Pipe>,
    endings: Vec<(u32, Ending)>,
}

impl Tasks {
    fn signal(&self, signal: Signal) {
        for group in self.groups.borrow().iter() {
            // A task with a terminal leads no group in its first moments.
            let _ = kill_process_group(*group, signal);
            if self.terminal.is_some() && signal == Signal::KILL {
                let _ = kill_process(*group, signal);
            }
        }
    }

    pub fn take(&mut self, message: ToNode, data: Vec<u8>) {
        match message {
            ToNode::Input => {
                if let Some(input) = &self.input {
                    let _ = input.send(data);
                }
            }
            ToNode::CloseInput => self.input = None,
            ToNode::Resize(size) => {
                if let Some(terminal) = &self.terminal {
                    set_size(terminal.get_ref(), size);
                }
            }
            ToNode::SignalTasks(signal) => {
                if let Some(signal) = Signal::from_named_raw(signal) {
                    self.signal(signal);
                }
            }
            ToNode::Terminate => {
                for group in self.groups.borrow().iter() {
                    self.node.children.terminate(*group);
                }
            }
            _ => {}
        }
    }
}

impl Drop for Tasks {
    fn drop(&mut self) {
        // A job that is being stopped has its grace period, whatever has become of its `srun`.
        if !self.node.children.is_stopping.get() {
            self.signal(Signal::KILL);
        }
        self.node.tasks.borrow_mut().retain(|(step, _)| *step != self.step);
    }
}

async fn write_all(pipe: &Pipe, mut data: &[u8]) -> io::Result<()> {
    while !data.is_empty() {
        data = &data[pipe
            .async_io(Interest::WRITABLE, |pipe| Ok(rustix::io::write(pipe, data)?))
            .await?..];
    }
    Ok(())
}

/// Every task gets all the input. One that has closed its end gets no more.
async fn feed(
    inputs: Vec<Pipe>,
    terminal: Option<Pipe>,
    mut chunks: mpsc::UnboundedReceiver<Vec<u8>>,
    sender: Sender<FromNode>,
) {
    while let Some(chunk) = chunks.recv().await {
        join_all(inputs.iter().chain(&terminal).map(|pipe| write_all(pipe, &chunk))).await;
        sender.send(&FromNode::InputTaken).await;
    }
    if let Some(terminal) = terminal {
        let _ = write_all(&terminal, &[CTRL_D]).await;
    }
}

async fn pass_output(
    (task, is_stderr, pipe): (u32, bool, Pipe),
    sender: &Sender<FromNode>,
    mut have_ended: watch::Receiver<bool>,
) {
    let mut buffer = vec![0; READ_BYTES];
    loop {
        let drained = async {
            let _ = have_ended.wait_for(|have_ended| *have_ended).await;
            tokio::time::sleep(DRAIN_TIMEOUT).await;
        };
        let count = tokio::select! {
            biased;
            count = pipe.async_io(Interest::READABLE, |pipe| Ok(rustix::io::read(pipe, &mut buffer[..])?)) => count,
            () = drained => return,
        };
        let Ok(count @ 1..) = count else { return };
        sender.send_with(&FromNode::Output { task, is_stderr }, &buffer[..count]).await;
    }
}

impl Node {
    fn task_variables(&self, launch: &Launch, local: u32) -> Variables {
        let node = &launch.node;
        let with_commas = |numbers: &mut dyn Iterator<Item = u32>| {
            Vec::from_iter(numbers.map(|number| number.to_string())).join(",")
        };
        let mut variables = variables::of_task(&self.pod_variables, &launch.variables);
        variables.extend(self.job_variables.clone());
        // A script may rename its job for its tasks, as Lightning advises for an interactive one.
        variables.extend(
            launch
                .variables
                .get_key_value("SLURM_JOB_NAME")
                .map(|(name, value)| (name.clone(), value.clone())),
        );
        variables.extend(launch.step_variables.clone());
        variables.extend(prefixed([
            ("PROCID", Some((node.first_task + local).to_string())),
            ("LOCALID", Some(local.to_string())),
            ("NODEID", Some(launch.node_index.to_string())),
            ("GTIDS", Some(with_commas(&mut (node.first_task..node.first_task + node.tasks)))),
            ("STEP_GPUS", self.job_variables.get("SLURM_JOB_GPUS").cloned()),
        ]));
        variables.insert("PWD".to_owned(), launch.folder.clone());
        variables.extend(
            launch.terminal.as_ref().map(|terminal| ("TERM".to_owned(), terminal.name.clone())),
        );
        let Some(cards) = node.cards.get(local as usize) else { return variables };
        variables.insert("SLURM_STEP_GPUS".to_owned(), with_commas(&mut cards.iter().copied()));
        for name in variables::CARD_LISTS {
            if let Some(list) = variables.get_mut(name) {
                let all = Vec::from_iter(list.split(','));
                *list = Vec::from_iter(
                    cards.iter().filter_map(|card| all.get(*card as usize).copied()),
                )
                .join(",");
            }
        }
        variables
    }

    /// Files are opened before any task starts, since opening one may empty it.
    fn task_commands(&self, launch: &Launch, ends: &mut Ends) -> anyhow::Result<Vec<Command>> {
        anyhow::ensure!(
            Path::new(&launch.folder).is_dir(),
            "the job's user finds no folder {}; choose another with --chdir",
            launch.folder
        );
        let mut commands = Vec::new();
        for local in 0..launch.node.tasks {
            let task = launch.node.first_task + local;
            let terminal = launch.terminal.as_ref().filter(|_| task == 0);
            let mut command = task_command(&launch.command, terminal.is_some());
            command.envs(self.task_variables(launch, local)).current_dir(&launch.folder);
            if let Some(terminal) = terminal {
                let (master, peer) = open_terminal(terminal.size).context("opening a terminal")?;
                command.stdin(peer.try_clone()?).stdout(peer.try_clone()?).stderr(peer);
                ends.outputs.push((
                    task,
                    false,
                    ends.terminal.insert(nonblocking(master)?).clone(),
                ));
                commands.push(command);
                continue;
            }
            let values = Values {
                step: Some(launch.step),
                node: Some(&launch.node.name),
                node_index: launch.node_index,
                task,
                ..self.job.pattern_values()
            };
            let mut output = |is_stderr, pattern: &Option<String>| match pattern {
                _ if launch.terminal.is_some() => anyhow::Ok(Stdio::null()),
                Some(pattern) => Ok(open_output(
                    &Path::new(&launch.folder).join(patterns::expand(pattern, values)),
                    launch.appends,
                )?
                .into()),
                None => {
                    let (reader, writer) = io::pipe()?;
                    ends.outputs.push((task, is_stderr, nonblocking(reader)?));
                    Ok(writer.into())
                }
            };
            command.stdout(output(false, &launch.output)?).stderr(output(true, &launch.error)?);
            command.stdin(Stdio::null()).process_group(0);
            if launch.has_input {
                let (reader, writer) = io::pipe()?;
                command.stdin(reader);
                ends.inputs.push(nonblocking(writer)?);
            }
            commands.push(command);
        }
        Ok(commands)
    }

    pub(super) fn launch(
        self: &Rc<Self>,
        launch: &Launch,
        sender: &Sender<FromNode>,
    ) -> anyhow::Result<Tasks> {
        let mut ends = Ends::default();
        let kills_before = memory::kills();
        let commands = self.task_commands(launch, &mut ends)?;
        let (input, chunks) = mpsc::unbounded_channel();
        let tasks = Tasks {
            node: self.clone(),
            step: launch.step,
            groups: Rc::default(),
            input: Some(input),
            terminal: ends.terminal.clone(),
        };
        for (mut command, task) in commands.into_iter().zip(launch.node.first_task..) {
            let (pid, ending) = self.children.start(&mut command).context("starting a task")?;
            tasks.groups.borrow_mut().push(pid);
            self.tasks.borrow_mut().push((launch.step, pid));
            ends.endings.push((task, ending));
        }
        spawn_local(feed(ends.inputs, ends.terminal, chunks, sender.clone()));

        let node = self.clone();
        let groups = tasks.groups.clone();
        let sender = sender.clone();
        let step = launch.step;
        spawn_local(async move {
            let have_ended = watch::Sender::new(false);
            let waiting = async {
                let report = async |(task, ending): (u32, Ending)| {
                    let (mut status, usage) = ending.await;
                    if status == Status::KILLED && memory::kills() > kills_before {
                        status = Status::OUT_OF_MEMORY;
                    }
                    sender.send(&FromNode::Exit { task, status }).await;
                    usage
                };
                let mut usage = Usage::default();
                for used in join_all(ends.endings.into_iter().map(report)).await {
                    usage.add(used);
                }
                node.tasks.borrow_mut().retain(|(other, _)| *other != step);
                // A task's children may still be saving their work, if the job is being stopped.
                if !node.children.is_stopping.get() {
                    for group in groups.take() {
                        let _ = kill_process_group(group, Signal::KILL);
                    }
                    have_ended.send_replace(true);
                }
                usage
            };
            let passing = join_all(
                ends.outputs
                    .into_iter()
                    .map(|output| pass_output(output, &sender, have_ended.subscribe())),
            );
            let (usage, _) = tokio::join!(waiting, passing);
            sender.send(&FromNode::Done(usage)).await;
        });
        Ok(tasks)
    }
}
