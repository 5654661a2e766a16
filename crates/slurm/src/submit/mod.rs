//! Turns the flags of `sbatch`, `srun` and `salloc` into one request to the gateway.

mod dependencies;
pub mod layout;
pub mod options;
mod placement;
pub mod variables;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context as _, anyhow, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use berth_api::{Rank, Resource, RunRequest, Task};
use berth_client::Client;
use berth_model::names;
use berth_slurm_syntax::names::object_name;
use berth_slurm_syntax::requests::Gres;

use self::layout::{NodeShare, QueueDefaults};
use self::options::Options;
use self::variables::{Exported, Variables};
use crate::cluster::{self, Amounts, Queues};
use crate::details::{Details, Kind, RENDEZVOUS_VARIABLES};
use crate::hidden_commands::{NODE_COMMAND, THIS_PROGRAM};
use crate::output::{self, Context};

pub struct Submission<'a> {
    pub options: &'a Options,
    pub kind: Kind,
    /// Unless `--job-name` gives another.
    pub name: &'a str,
    /// As `scontrol` shows it.
    pub command: Option<String>,
    /// A batch script, and its arguments.
    pub script: Option<(&'a [u8], &'a [String])>,
}

pub struct Submitted {
    pub number: i64,
    /// Those of `SLURM_*` that come from its flags.
    pub variables: Variables,
}

/// The queue of a job, and what follows from it.
#[derive(Default)]
struct Destination {
    queue: Option<String>,
    defaults: QueueDefaults,
    nodes: Option<berth_model::HashSet<String>>,
}

fn destination(client: &Client, options: &Options) -> anyhow::Result<Destination> {
    let partition = options.get("partition");
    let account = options.get("account");
    if partition.or(account).is_none() && options.gpu_requests().next().is_none() {
        return Ok(Destination::default());
    }
    ensure!(
        !partition.is_some_and(|names| names.contains(',')),
        "Berth does not support several partitions in --partition"
    );
    let queues = Queues::read(client)?;
    let find = |name: Option<&str>, noun: &str| {
        let found = name.map(|name| {
            queues.find(name).with_context(|| {
                format!(
                    "Invalid {noun} name specified: there is no queue {:?}; `sinfo` lists them",
                    object_name(name)
                )
            })
        });
        found.transpose()
    };
    let partition = find(partition, "partition")?;
    let account = find(account, "account")?;
    let queue = match account.or(partition) {
        Some(queue) => queue.to_owned(),
        None => cluster::default_queue(client)?,
    };
    let sources = || partition.into_iter().chain([&*queue]);
    let shards =
        sources().find_map(|queue| queues.annotation(queue, names::SHARDS_PER_GPU)?.parse().ok());
    Ok(Destination {
        defaults: QueueDefaults {
            cpus_per_gpu: sources().find_map(|queue| queues.cpus_per_gpu(queue)),
            shards_per_gpu: shards.filter(|shards| *shards > 0),
        },
        nodes: partition.and_then(|partition| queues.node_names(partition)),
        queue: account.or(partition).map(str::to_owned),
    })
}

/// A job that names no queue goes to that of its reservation.
fn use_reservation(client: &Client, name: &str, request: &mut RunRequest) -> anyhow::Result<()> {
    let name = object_name(name);
    let reservations = cluster::items(client, Resource::Reservations)?;
    let found = reservations
        .iter()
        .find(|it| cluster::name_of(it) == name && it["status"]["state"] != "Ended");
    let queue = found.and_then(|it| it["spec"]["queue"].as_str()).with_context(|| format!("Requested reservation is invalid: no reservation {name:?} takes jobs; `berth get reservations` lists them"))?;
    request.queue.get_or_insert_with(|| queue.to_owned());
    request.labels.insert(names::RESERVATION_LABEL.to_owned(), name);
    Ok(())
}

/// Slurm's default QOS needs no class.
fn priority_class(client: &Client, qos: &str) -> anyhow::Result<Option<String>> {
    let name = object_name(qos);
    let exists = cluster::items(client, Resource::PriorityClasses)?
        .iter()
        .any(|class| cluster::name_of(class) == name);
    ensure!(
        exists || name == "normal",
        "Invalid qos specification: there is no PriorityClass {name:?}"
    );
    Ok(exists.then_some(name))
}

fn resources(Amounts { cpus, memory_mib, gpu_milli }: Amounts) -> BTreeMap<String, String> {
    let amounts = [
        (names::CPU, Some(cpus.to_string())),
        (names::MEMORY, (memory_mib > 0).then(|| format!("{memory_mib}Mi"))),
        (names::GPU, (gpu_milli >= 1000).then(|| (gpu_milli / 1000).to_string())),
        (names::GPU_MILLI, (1..1000).contains(&gpu_milli).then(|| gpu_milli.to_string())),
    ];
    amounts.into_iter().filter_map(|(name, amount)| Some((name.to_owned(), amount?))).collect()
}

fn current_umask() -> u32 {
    let mask = rustix::process::umask(rustix::fs::Mode::empty());
    rustix::process::umask(mask);
    mask.bits()
}

impl Submission<'_> {
    fn details(&self, folder: String) -> Details {
        let options = self.options;
        let text = |flag: &str| options.get(flag).map(str::to_owned);
        let of_script = |flag: &str| text(flag).filter(|_| self.kind == Kind::Batch);
        let gres = match (&options.gres, options.get("gres")) {
            (Some(Gres::Cards(_) | Gres::Shards(_)), Some(gres)) => {
                Some(format!("gres:{}", gres.trim_start_matches("gres:")))
            }
            _ => options.get("gpus-per-node").map(|gpus| format!("gres:gpu:{gpus}")),
        };
        let whole_cards = options.gpus_per_task.as_ref().map(|gpus| (gpus.milli / 1000) as u32);
        Details {
            name: options.get("job-name").unwrap_or(self.name).to_owned(),
            kind: self.kind,
            login: output::login(),
            uid: nix::unistd::getuid().as_raw(),
            umask: current_umask(),
            folder,
            command: self.command.clone(),
            partition: text("partition"),
            account: text("account"),
            qos: text("qos"),
            reservation: text("reservation"),
            comment: text("comment"),
            dependency: text("dependency"),
            constraint: text("constraint"),
            node_list: text("nodelist"),
            exclude: text("exclude"),
            gres,
            memory: options.memory,
            cpus_per_task: options.cpus_per_task,
            gpus_per_task: whole_cards.filter(|cards| *cards > 0 && !options.has("gpu-bind")),
            tasks_per_gpu: options.tasks_per_gpu.filter(|_| !options.has("gpu-bind")),
            begin: options.begin,
            input: of_script("input"),
            output: of_script("output"),
            error: of_script("error"),
            appends: options.appends() == Some(true),
            is_never_requeued: options.is_never_requeued || self.kind != Kind::Batch,
            warning: options.warning,
            ..Details::default()
        }
    }

    /// All of the request that does not depend on how the job is laid out.
    fn request(&self, client: &Client, details: &mut Details) -> anyhow::Result<RunRequest> {
        let options = self.options;
        let Exported { inherited, mut named } = Exported::new(options.get("export"));
        // The gateway would leave these behind, as it must for `berth run`.
        let is_kept = |name: &str| {
            variables::is_setting(name)
                || RENDEZVOUS_VARIABLES.contains(&name)
                || ["LD_PRELOAD", "TMPDIR"].contains(&name)
        };
        let is_berths_own =
            output::variable("POD_RUN_ID").is_some() && output::variable("SLURM_JOB_ID").is_none();
        for (name, value) in inherited.iter().filter(|(name, _)| is_kept(name) && !is_berths_own) {
            named.entry(name.clone()).or_insert_with(|| value.clone());
        }
        details.own_variables = named
            .keys()
            .filter(|name| RENDEZVOUS_VARIABLES.contains(&name.as_str()))
            .cloned()
            .collect();

        let begin = options.begin.filter(|begin| i64::from(*begin) > output::unix_now());
        let keeps_waiting = self.kind == Kind::Batch
            && !options.dependencies.all.is_empty()
            && !options
                .get("kill-on-invalid-dep")
                .is_some_and(|word| word.eq_ignore_ascii_case("yes"));
        let annotations = [
            (names::JOB_CREDENTIAL, Some(true.to_string())),
            (names::KEEP_WAITING, keeps_waiting.then(|| true.to_string())),
            (
                names::BEGIN,
                begin
                    .map(|begin| {
                        jiff::Timestamp::from_second(begin.into()).map(|at| at.to_string())
                    })
                    .transpose()?,
            ),
            (
                names::SIGNAL,
                options.warning.map(|warning| format!("B:USR1@{}", warning.lead_seconds)),
            ),
        ];
        let (script, arguments) = self.script.unzip();
        let indexes = options.array.iter().flat_map(|array| array.indexes.iter());
        Ok(RunRequest {
            command: [
                &[THIS_PROGRAM.to_owned(), NODE_COMMAND.to_owned()],
                arguments.unwrap_or_default(),
            ]
            .concat(),
            name_prefix: Some(details.name.clone()),
            namespace: output::variable("POD_NAMESPACE")
                .or(client.known_namespace().map(str::to_owned)),
            annotations: annotations
                .into_iter()
                .filter_map(|(key, value)| Some((key.to_owned(), value?)))
                .collect(),
            priority_class: options
                .get("qos")
                .map(|qos| priority_class(client, qos))
                .transpose()?
                .flatten(),
            models: options.gpu_model().map(placement::model_name).into_iter().collect(),
            has_leader: true,
            must_fit: true,
            inherited_env: inherited,
            private_env: named,
            // A step has a folder of its own, which the node may lack if `salloc` ran on a laptop.
            workdir: (self.kind == Kind::Batch).then(|| details.folder.clone()),
            input_data: script.map(|script| BASE64_STANDARD.encode(script)),
            time: options.time_limit.map(|seconds| format!("{seconds}s")),
            requeue: details.is_never_requeued.then_some(false),
            tasks: indexes.map(|index| Task { index, after: Vec::new() }).collect(),
            throttle: options.array.as_ref().and_then(|array| array.throttle),
            hold: options.has("hold"),
            ..RunRequest::default()
        })
    }

    pub fn submit(&self, context: Context, client: &Client) -> anyhow::Result<Submitted> {
        let options = self.options;
        if options.has("mail-type") || options.has("mail-user") {
            context.warn("Berth sends no mail, so --mail-type and --mail-user have no effect");
        }
        if let Some((nodes, tasks)) =
            options.nodes.zip(options.tasks).filter(|(nodes, tasks)| nodes > tasks)
        {
            context.warn(format_args!(
                "{tasks} tasks cannot use {nodes} nodes, so the job gets {tasks}"
            ));
        }
        let here = std::env::current_dir().context("finding the working folder")?;
        let text = |path: &Path| {
            path.to_str().map(str::to_owned).with_context(|| format!("{path:?} is not UTF-8"))
        };
        let folder = options.get("chdir").map_or(here.clone(), |folder| here.join(folder));
        let mut details = self.details(text(&folder)?);

        let Destination { queue, defaults, nodes } = destination(client, options)?;
        let mut request = RunRequest {
            queue,
            affinity: options.affinity(nodes.as_ref()),
            ..self.request(client, &mut details)?
        };
        if let Some(name) = options.get("reservation") {
            use_reservation(client, name, &mut request)?;
        }
        if !options.dependencies.all.is_empty() {
            dependencies::add(context, client, &options.dependencies, &details.name, &mut request)
                .context("Job dependency problem")?;
        }
        let submit_dir = text(&here)?;
        let mut send = |layout: &[NodeShare]| {
            let rank = |(rank, share): (usize, &NodeShare)| Rank {
                resources: resources(share.amounts),
                node: options.node_list.get(rank).cloned(),
            };
            request.nodes = Some(layout.len() as u32);
            request.ranks = layout.iter().enumerate().map(rank).collect();
            details.tasks = layout.iter().map(|share| share.tasks).collect();
            request.annotations.insert(names::DETAILS.to_owned(), details.to_json());
            let variables = variables::of_request(options, layout, &submit_dir);
            request.private_env.extend(variables.clone());
            let response = client.submit(&request)?;
            for warning in &response.warnings {
                context.warn(&warning.error);
            }
            let number = response.number.ok_or_else(|| {
                anyhow!("the job was deleted at once, or the gateway is of an older release")
            })?;
            anyhow::Ok(Submitted { number, variables })
        };

        // Most jobs fit as they are first laid out, and so need no list of nodes.
        let mut refusal = None;
        if !options.needs_nodes() && nodes.is_none() {
            match send(&options.layout(options.node_count().unwrap_or(1), defaults)?) {
                Err(error)
                    if error.is::<berth_client::Refused>()
                        && options.node_count().is_none()
                        && options.most_nodes() > 1 =>
                {
                    refusal = Some(error);
                }
                result => return result,
            }
        }
        let candidates = options.candidates(cluster::nodes(client)?, nodes)?;
        let layout = options.fitted_layout(&candidates, defaults)?;
        match refusal {
            Some(refusal) if layout.len() == 1 => Err(refusal),
            _ => send(&layout),
        }
    }
}
