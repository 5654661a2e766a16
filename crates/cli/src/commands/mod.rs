//! One module for each command, and what they share.

pub mod address;
pub mod apply;
pub mod audit;
pub mod bundled;
pub mod capacity;
pub mod config;
pub mod control;
pub mod cp;
pub mod dashboard;
pub mod defrag;
pub mod delete;
pub mod describe;
pub mod device_stub;
pub mod doctor;
pub mod drift;
pub mod exec;
pub mod explain;
pub mod get;
pub mod health;
pub mod import;
pub mod jobs;
pub mod join;
pub mod login;
pub mod logs;
pub mod maintenance;
pub mod migrate;
pub mod node;
pub mod notebook;
pub mod operator;
pub mod port_forward;
pub mod queue;
pub mod report;
pub mod reserve;
pub mod resize;
pub mod run;
pub mod secret;
pub mod serve;
pub mod shadow;
pub mod simulate;
pub mod slurm;
pub mod ssh;
pub mod status;
pub mod token;
pub mod top;
pub mod up;
pub mod usage;
pub mod wait;
pub mod webhook;

/// For the commands whose only other output is for people.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum JsonOutput {
    Json,
}

/// The gateway runs a write once for each id, however often the write is retried.
fn new_request_id() -> String {
    uuid::Uuid::now_v7().to_string()
}

fn plugin_json(text: &str) -> Result<(String, berth_bus::pb::Json), String> {
    let (plugin, json) = text.split_once('=').ok_or("write it as PLUGIN=JSON")?;
    let value: serde_json::Value =
        serde_json::from_str(json).map_err(|error| format!("is not JSON after the =: {error}"))?;
    Ok((plugin.to_owned(), (&value).into()))
}
