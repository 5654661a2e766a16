//! A command to queue, as `berth run` and the Python package describe it.

use std::collections::BTreeMap;

use berth_model::cards::WHOLE_MILLI;
use berth_model::error::Warning;
use berth_model::quantity::Quantity;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::model_schemas::RefusalSchema;

/// Most fields are the flags of `berth run`, with the same text for their values.
#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
#[schema(examples(json!({"command": ["python", "train.py"], "gpus": "0.5"})))]
pub struct RunRequest {
    pub command: Vec<String>,
    pub name: Option<String>,
    /// What a name that is generated begins with. Default: the command's.
    pub name_prefix: Option<String>,
    pub namespace: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub queue: Option<String>,
    pub priority_class: Option<String>,

    pub gpus: Option<String>,
    pub gpu_memory: Option<String>,
    pub models: Vec<String>,
    pub cpu: Option<String>,
    pub cpu_bind: bool,
    pub memory: Option<String>,
    pub resources: BTreeMap<String, String>,
    /// For each resource plugin, its request as JSON.
    pub plugins: BTreeMap<String, String>,
    pub node: Option<String>,
    pub selector: BTreeMap<String, String>,
    pub nodes: Option<u32>,
    /// As in a pod's spec.
    #[schema(value_type = Option<Object>)]
    pub affinity: Option<serde_json::Map<String, serde_json::Value>>,
    /// By rank, what sets a gang's first members apart from the rest.
    pub ranks: Vec<Rank>,
    /// The gang ends when its first member does.
    pub has_leader: bool,
    /// Refuses work that too few nodes could hold, and gives each member of a gang a node of its own.
    pub must_fit: bool,

    pub image: Option<String>,
    pub host_network: bool,
    pub pull_secrets: Vec<String>,

    /// Variables that stand in the manifest, where others can read them.
    pub env: BTreeMap<String, String>,
    /// Variables that are encrypted, and never shown.
    pub private_env: BTreeMap<String, String>,
    /// The caller's whole environment. It is kept as `privateEnv` is, less what belongs to the
    /// caller's machine.
    pub inherited_env: BTreeMap<String, String>,
    /// Each is `NAME`, or `VARIABLE=SECRET/KEY`.
    pub secrets: Vec<String>,
    pub workdir: Option<String>,
    /// The caller's folder, where a plain process starts unless it has a `workdir` or an `upload`.
    pub submit_dir: Option<String>,
    /// The id of an attachment: a gzipped tar archive of the folder to start in.
    pub upload: Option<String>,
    /// The id of an attachment, which the pod finds at `$POD_INPUT_FILE`. Whatever it writes to
    /// `$POD_RESULT_FILE` is kept as its result.
    pub input: Option<String>,
    /// In place of `input`, its bytes in base64.
    pub input_data: Option<String>,
    pub output: Option<String>,
    /// With either of these, the command starts once a client has attached.
    pub stdin: bool,
    pub tty: bool,

    pub duration: Option<String>,
    pub time: Option<String>,
    pub signal: Option<String>,
    pub grace: Option<String>,
    pub requeue: Option<bool>,
    pub retries: Option<u32>,
    pub array: Option<String>,
    /// In place of `array`: each index is a job of its own, which may be a gang.
    pub tasks: Vec<Task>,
    /// How many of `tasks` run at once.
    pub throttle: Option<u32>,
    pub after: Vec<String>,
    pub after_any: Vec<String>,
    pub hold: bool,
}

#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Rank {
    pub resources: BTreeMap<String, String>,
    pub node: Option<String>,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Task {
    pub index: u32,
    /// The jobs that must succeed first, beside those of the whole request.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub after: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct RunResponse {
    /// With `tasks`, that of the last, which is the array's too. Null for an `array`.
    #[serde(default)]
    pub number: Option<i64>,
    pub namespace: String,
    pub name: String,
    /// By rank; with `tasks`, those of the last. Empty for an array, whose pods are made as they are needed.
    pub pods: Vec<String>,
    #[schema(value_type = Vec<RefusalSchema>)]
    pub warnings: Vec<Warning>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct StoredAttachment {
    pub id: String,
}

/// The value of `--gpus`.
#[derive(Clone, Copy)]
pub enum Gpus {
    Whole(i128),
    Milli(i128),
}

impl std::str::FromStr for Gpus {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let amount: Quantity = text.parse().map_err(|error| format!("it {error}"))?;
        match amount.millis() {
            _ if amount.is_whole() => Ok(Self::Whole(amount.units())),
            milli if milli < WHOLE_MILLI.into() && milli * 1000 == amount.micros() => {
                Ok(Self::Milli(milli))
            }
            _ => Err("give a whole number of cards, or a fraction of one in steps of 0.001".into()),
        }
    }
}
