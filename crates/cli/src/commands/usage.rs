//! `berth usage`.

use std::collections::BTreeMap;

use berth_api::{self as api, UsageItem, Waste};
use clap::ValueEnum;
use serde_json::{Map, Value, json};

use crate::connection::Connection;
use crate::output;

#[derive(Clone, PartialEq, Eq)]
enum Key {
    Queue,
    Namespace,
    Model,
    User,
    Label(String),
}

fn parse_key(text: &str) -> Result<Key, &'static str> {
    match (text, text.strip_prefix("label:")) {
        (_, Some(key)) if key.starts_with(|first: char| first.is_ascii_alphanumeric()) => {
            Ok(Key::Label(key.to_owned()))
        }
        ("queue", _) => Ok(Key::Queue),
        ("namespace", _) => Ok(Key::Namespace),
        ("model", _) => Ok(Key::Model),
        ("user", _) => Ok(Key::User),
        _ => Err("choose from queue, namespace, model, user and label:KEY"),
    }
}

impl Key {
    fn name(&self) -> &str {
        match self {
            Self::Queue => "queue",
            Self::Namespace => "namespace",
            Self::Model => "model",
            Self::User => "user",
            Self::Label(_) => "label",
        }
    }

    fn of<'a>(&self, item: &'a UsageItem) -> &'a str {
        match self {
            Self::Queue => &item.queue,
            Self::Namespace => &item.namespace,
            Self::Model => &item.model,
            Self::User => item.user.as_deref().unwrap_or_default(),
            Self::Label(_) => item.label.as_deref().unwrap_or_default(),
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Csv,
    Json,
}

#[derive(Default)]
struct Hours {
    allocated: f64,
    lost: f64,
    cpu: Option<f64>,
    measured: f64,
    used: f64,
}

impl Hours {
    fn figures(&self) -> impl Iterator<Item = f64> {
        [self.allocated, self.lost].into_iter().chain(self.cpu).chain([self.measured, self.used])
    }
}

/// Show the GPU-hours that were allocated over a period, those really used, and those lost to evictions
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth usage --since 24h
  berth usage --by user,label:project
  berth usage --since 2026-03-01 --until 2026-04-01 --by queue -o csv")]
pub struct Usage {
    /// How long ago, or a date or time in UTC; no earlier than the cluster's usage_history
    #[arg(long, value_name = "TIME", default_value = "7d")]
    since: String,
    /// The same [default: now]
    #[arg(long, value_name = "TIME")]
    until: Option<String>,
    /// What to sum by: queue, namespace, model, user, and one label:KEY
    #[arg(long, value_parser = parse_key, value_delimiter = ',', default_value = "queue,namespace,model")]
    by: Vec<Key>,
    /// Add core-hours of CPU, with those of the pods that have no GPU
    #[arg(long)]
    cpu: bool,
    /// [default: all that the token may see]
    #[arg(short, long)]
    namespace: Option<String>,
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
    #[command(flatten)]
    connection: Connection,
}

impl Usage {
    pub fn run(self) -> anyhow::Result<()> {
        let mut labels = self
            .by
            .iter()
            .filter_map(|key| if let Key::Label(label) = key { Some(label) } else { None });
        let label = labels.next();
        if labels.next().is_some() {
            return Err(crate::usage_error("--by takes one label at a time"));
        }
        let by_user = self.by.contains(&Key::User).then(|| true.to_string());
        let cpu = self.cpu.then(|| true.to_string());
        let query = [
            ("cpu", cpu.as_ref()),
            ("byUser", by_user.as_ref()),
            ("byLabel", label),
            ("since", Some(&self.since)),
            ("until", self.until.as_ref()),
            ("namespace", self.namespace.as_ref()),
        ];
        let query: Vec<_> =
            query.into_iter().filter_map(|(key, value)| Some((key, value?.as_str()))).collect();
        let api::Usage { since, until, items, largest_waste } =
            self.connection.client()?.get_with(api::USAGE, &query)?;
        let mut sums: BTreeMap<Vec<&str>, Hours> = BTreeMap::new();
        for item in &items {
            let sum = sums.entry(self.by.iter().map(|key| key.of(item)).collect()).or_default();
            sum.allocated += item.gpu_hours;
            sum.lost += item.lost_gpu_hours;
            sum.measured += item.measured_gpu_hours;
            sum.used += item.used_gpu_hours;
            sum.cpu = item.cpu_hours.map(|hours| hours + sum.cpu.unwrap_or(0.0));
        }
        let names = || self.by.iter().map(|key| key.name());
        match self.output {
            Some(Format::Json) => {
                let item = |(keys, hours): (&Vec<&str>, &Hours)| {
                    let keys =
                        names().zip(keys).map(|(name, key)| (name.to_owned(), Value::from(*key)));
                    keys.chain([
                        ("gpuHours".to_owned(), json!(hours.allocated)),
                        ("lostGpuHours".to_owned(), json!(hours.lost)),
                        ("measuredGpuHours".to_owned(), json!(hours.measured)),
                        ("usedGpuHours".to_owned(), json!(hours.used)),
                    ])
                    .chain(hours.cpu.map(|hours| ("cpuHours".to_owned(), json!(hours))))
                    .collect::<Map<_, _>>()
                };
                output::print_json(
                    &json!({"since": since, "until": until, "items": sums.iter().map(item).collect::<Vec<_>>(), "largestWaste": largest_waste}),
                )
            }
            // Every name begins with a letter or a digit, so no cell can pass for a formula.
            Some(Format::Csv) => output::emit(|out| {
                output::note(format_args!("From {since} to {until}."));
                let mut writer = csv::Writer::from_writer(out);
                writer.write_record(
                    names()
                        .chain(["gpu_hours", "lost_gpu_hours"])
                        .chain(self.cpu.then_some("cpu_hours"))
                        .chain(["measured_gpu_hours", "used_gpu_hours"]),
                )?;
                for (keys, hours) in &sums {
                    let figures =
                        Vec::from_iter(hours.figures().map(|hours| format!("{hours:.6}")));
                    writer.write_record(
                        keys.iter().copied().chain(figures.iter().map(String::as_str)),
                    )?;
                }
                writer.flush()
            }),
            None if sums.is_empty() => {
                output::note(format_args!("No GPUs were allocated from {since} to {until}."));
                Ok(())
            }
            None => {
                let header: Vec<String> = names()
                    .chain(["gpu-hours", "lost"])
                    .chain(self.cpu.then_some("cpu-hours"))
                    .chain(["measured", "used"])
                    .map(str::to_uppercase)
                    .collect();
                let rows = sums.iter().map(|(keys, hours)| {
                    let keys = keys
                        .iter()
                        .map(|key| if key.is_empty() { "<none>" } else { key }.to_owned());
                    keys.chain(hours.figures().map(|hours| format!("{hours:.3}")))
                        .collect::<Vec<_>>()
                });
                let table =
                    output::table(&header.iter().map(String::as_str).collect::<Vec<_>>(), rows);
                output::print(format_args!(
                    "{table}\n\n{:.3} GPU-hours from {since} to {until}. Evictions threw away {:.3}.{}",
                    sums.values().map(|hours| hours.allocated).sum::<f64>(),
                    sums.values().map(|hours| hours.lost).sum::<f64>(),
                    waste_table(&largest_waste)
                ))
            }
        }
    }
}

fn waste_table(runs: &[Waste]) -> String {
    if runs.is_empty() {
        return String::new();
    }
    let rows = runs.iter().map(|run| {
        [
            format!("{}/{}", run.namespace, run.pod.as_deref().unwrap_or("<deleted>")),
            run.queue.clone(),
            run.user.clone(),
            format!("{:.3}", run.gpu_hours),
            output::percent(run.used_gpu_hours, run.gpu_hours),
            format!("{:.3}", run.gpu_hours - run.used_gpu_hours),
        ]
    });
    format!(
        "\n\nThe largest waste\n{}",
        output::table(&["POD", "QUEUE", "USER", "GPU-HOURS", "BUSY", "UNUSED"], rows)
    )
}
